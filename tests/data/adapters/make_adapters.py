"""Has PEFT write the test adapters, and gives their expected values. See README.md."""

import argparse
import functools
import json
import pathlib
import shutil
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "models"))

import adapter_bugs
import layouts
import make
import peft
import random_model
import reference
import tokenizers
import torch
import transformers
import writers
from adapter_recipes import ADAPTERS
from peft.tuners.lora import LoraLayer
from peft.utils.other import ModulesToSaveWrapper

HERE = pathlib.Path(__file__).parent
STRENGTH = 0.5  # The size of a change, against the size of the matrix that it changes.


class Base:
    """A tiny model of ../models, over its dequantized weights."""

    def __init__(self, name):
        self.recipe = next(recipe for recipe in make.ALL_RECIPES if recipe.name == name)
        self.folder, family = make.HERE / name, self.recipe.family
        self.config = json.loads((self.folder / "config.json").read_text())
        self.config.pop("quantization_config", None)
        like = layouts.assemble(layouts.stored(random_model.create(self.recipe)), family)
        pieces = {n: weight for n, weight, *_ in writers.dequantize(self.folder, like, family)}
        self.weights = layouts.assemble(pieces, family)
        self.expected = json.loads((self.folder / "expected.json").read_text())
        if reference.gap(self.build(), self.expected["cases"])["worst"] > 1e-3:
            raise RuntimeError(f"{name} does not give its own expected values")

    def build(self, dtype=torch.float32):
        if self.recipe.vision is None:
            return reference.build(self.config, self.weights, dtype)
        # From the recipe, since MLX leaves the vision tower out of its checkpoints.
        model, family = random_model.create(self.recipe), self.recipe.family
        for name, tensor in layouts.stored(model).items():
            if layouts.locate(name, family)[0] in self.weights:
                tensor.data = layouts.select(self.weights, name, family)
            tensor.data = tensor.data.to(dtype)
        return model.eval()

    def adapted(self, folder, dtype=torch.float32):
        model = self.build(dtype)
        return peft.PeftModel.from_pretrained(model, folder, autocast_adapter_dtype=False).eval()


def perturb(model, experts):
    """Stands in for training."""
    for name, module in model.named_modules():
        if isinstance(module, LoraLayer):
            b = module.lora_B["default"].weight.normal_()
            b *= STRENGTH * module.weight.norm() / module.get_delta_weight("default").norm()
            if name.endswith(("o_proj", "out_proj", "down_proj")):
                b[:experts] *= 0.1  # The marks of random_model.separate_routes.
        elif isinstance(module, ModulesToSaveWrapper):
            weight = module.modules_to_save["default"].weight
            weight += STRENGTH * weight.std() * torch.randn_like(weight)


def write_adapter(adapter, base, folder, attempt):
    torch.manual_seed(sum(adapter.name.encode()) + attempt)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **json.loads(json.dumps(adapter.config)))
    model = base.build(torch.bfloat16)
    model.name_or_path = f"tests/data/models/{adapter.base}"
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=not adapter.bf16)
    sizes = base.recipe.config
    perturb(model, sizes.get("num_experts") or sizes.get("num_local_experts", 0))
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()


def draw_adapter(adapter, base, attempt):
    folder = HERE / adapter.name
    write_adapter(adapter, base, folder, attempt)
    model = base.adapted(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(base.folder / "tokenizer.json"))
    lengths = base.recipe.longest_prompt, adapter.greedy_tokens
    cases = list(reference.tiny_cases(model, tokenizer, *lengths))
    gap = reference.gap(base.adapted(folder, torch.bfloat16), cases)
    expected = {
        "description": adapter.description,
        "producer": make.versions(["transformers", "peft"]),
        "base": adapter.base,
        **{key: base.expected[key] for key in ("formats", "mixture") if key in base.expected},
        "bf16_gap": gap,
        "cases": cases,
    }
    make.save_expected(expected, folder)
    adapter_bugs.check_sensitivity(model, cases, gap)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[a.name for a in ADAPTERS], metavar="NAME")
    arguments = parser.parse_args()
    sys.modules["gptqmodel"] = None  # PEFT would import it if installed, and it patches torch.
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()

    load_base = functools.cache(Base)
    for adapter in ADAPTERS:
        if not arguments.only or adapter.name in arguments.only:
            draw = functools.partial(draw_adapter, adapter, load_base(adapter.base))
            make.draw_until_sound(adapter.name, draw)


if __name__ == "__main__":
    main()
