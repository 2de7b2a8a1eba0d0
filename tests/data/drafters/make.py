"""Writes the drafters of recipes.py, with their reference classes' logits: see README.md."""

import argparse
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import storage
import torch
import transformers
from recipes import RECIPES
from safetensors.torch import save_file

HERE = Path(__file__).resolve().parent
LOGIT_STRIDE = 4


@dataclass
class States:
    """What the target computed for one sequence."""

    residuals: list  # After 0 layers, after 1, and so on.
    normed: torch.Tensor
    keys_and_values: dict

    def taps(self, layers):
        return torch.cat([self.residuals[layer] for layer in layers], -1)


class Target:
    def __init__(self, name):
        folder = HERE.parent / "models" / name
        config = json.loads((folder / "config.json").read_text())
        self.text_config = config.get("text_config", config)
        is_muse = config["model_type"] == "muse_glimmer"  # Only its multimodal class has a head.
        kind = (
            transformers.AutoModelForImageTextToText
            if is_muse
            else transformers.AutoModelForCausalLM
        )
        self.model = kind.from_pretrained(folder, dtype=torch.float32)
        self.embedding = self.model.get_input_embeddings().weight
        self.rounded_head = storage.rounded("lm_head", self.model.get_output_embeddings().weight)
        cases = json.loads((folder / "expected.json").read_text())["cases"]
        by_length = sorted(range(len(cases)), key=lambda i: len(cases[i]["prompt_ids"]))
        self.cases = {index: cases[index] for index in (by_length[0], by_length[-1])}

    def run(self, ids):
        decoder, residuals = self.model.get_decoder(), []
        hooks = [decoder.layers[0].register_forward_pre_hook(lambda _, x: residuals.append(x[0]))]
        for layer in decoder.layers:
            hooks.append(layer.register_forward_hook(lambda _, x, y: residuals.append(y)))
        is_gemma = self.text_config["model_type"] == "gemma4_text"
        extra = {"return_shared_kv_states": True} if is_gemma else {}
        output = decoder(input_ids=torch.tensor([ids]), use_cache=False, **extra)
        for hook in hooks:
            hook.remove()
        return States(residuals, output.last_hidden_state, output.get("shared_kv_states"))


def record(target, drafter):
    """Returns the tensors of expected.safetensors."""
    tensors = {}
    for index, case in target.cases.items():
        ids = case["prompt_ids"] + case["greedy_ids"]
        states = target.run(ids)
        rounds = [drafter.draft(states, ids, p) for p in range(len(case["prompt_ids"]), len(ids))]
        logits = [torch.stack([d.logits[::LOGIT_STRIDE] for d in drafts]) for drafts in rounds]
        tensors[f"{index}.logits"] = torch.stack(logits).half()
        tensors[f"{index}.drafts"] = torch.tensor(
            [[d.token if d.is_sure else -1 for d in drafts] for drafts in rounds]
        ).float()
        tensors[f"{index}.margins"] = torch.tensor([[d.margin for d in r] for r in rounds])
    return tensors


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def make(name):
    target_name, description, create = RECIPES[name]
    target = Target(target_name)
    torch.manual_seed(sum(name.encode()))
    drafter = create(target)
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    if drafter.config:
        write_json(folder / "config.json", drafter.config)
    tensors = {key: tensor.contiguous() for key, tensor in drafter.tensors.items()}
    file = "model.safetensors" if drafter.config else "model_mtp.safetensors"
    save_file(tensors, folder / file)
    save_file(record(target, drafter), folder / "expected.safetensors")
    expected = {"description": description, "target": target_name, "cases": list(target.cases)}
    write_json(folder / "expected.json", expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    with torch.no_grad():
        for name in parser.parse_args().only:
            make(name)
            print(name)


if __name__ == "__main__":
    main()
