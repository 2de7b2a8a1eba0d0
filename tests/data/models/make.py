"""Makes the test checkpoints and their expected values. See README.md."""

import argparse
import functools
import importlib.metadata
import json
import pathlib
import re
import shutil
import tempfile

import huggingface_hub
import layouts
import planted_bugs
import random_model
import reference
import texts
import tokenizers
import torch
import transformers
import writers
from family_recipes import FAMILY_RECIPES
from float_recipes import FLOAT_RECIPES
from hybrid_recipes import HYBRID_RECIPES
from packed_recipes import PACKED_RECIPES
from recipes import RECIPES, AutoRound, Bnb, Compressed, Gptq, Mlx, ModelOpt, Mxfp4
from variant_recipes import VARIANT_RECIPES

HERE = pathlib.Path(__file__).parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_MODELS = {
    SMOLLM2: texts.SMOLLM2_PROMPTS,
    "ibm-granite/granite-3.1-1b-a400m-instruct": texts.GRANITE_PROMPTS,
}
ALL_RECIPES = (
    RECIPES + FAMILY_RECIPES + PACKED_RECIPES + HYBRID_RECIPES + FLOAT_RECIPES + VARIANT_RECIPES
)
PRODUCERS = {
    Bnb: ["bitsandbytes"],
    Mlx: ["mlx", "mlx-lm"],
    Mxfp4: ["mlx"],
    Gptq: ["gptqmodel"],
    Compressed: ["compressed-tensors"],
    ModelOpt: ["nvidia-modelopt"],
    AutoRound: ["auto-round"],
}
ATTEMPTS = 6


def versions(packages):
    return ", ".join(f"{p} {importlib.metadata.version(p)}" for p in packages)


def save_expected(expected, output):
    text = json.dumps(expected, indent=2)
    text = re.sub(r"\[\n[-+e\d.,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)
    output.mkdir(exist_ok=True)
    (output / "expected.json").write_text(text + "\n")
    margin = min(min(case["greedy_margins"]) for case in expected["cases"])
    print(f"{output.name}: bf16 gap {expected['bf16_gap']}, least margin {margin}", flush=True)


def write_expected(folder, source, output, description, quantizers, prompts):
    """Describes the checkpoint in `folder`, which was quantized from the one in `source`.

    `prompts` are a real model's texts, or the length of a tiny model's longest prompt.
    """
    tiny = isinstance(prompts, int)
    config = json.loads((source / "config.json").read_text())
    config = config.get("text_config", config)
    weights, formats = writers.read_weights(folder, source, config["model_type"])
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    find_cases = reference.tiny_cases if tiny else reference.real_cases
    model = reference.build(config, weights)
    cases = list(find_cases(model, tokenizer, prompts))
    gap = reference.gap(reference.build(config, weights, torch.bfloat16), cases)

    packages = ["transformers"]
    for kind, names in PRODUCERS.items():
        packages += names * any(isinstance(q, kind) for q in quantizers)
    expected = {
        "description": description,
        "producer": versions(packages),
        "formats": formats,
        **({"mixture": True} if layouts.top_k(config) else {}),
        "bf16_gap": gap,
        "cases": cases,
    }
    if tiny:
        named = sorted(layouts.separated(weights, model).items())
        expected["fingerprints"] = {name: reference.fingerprint(w) for name, w in named}
    save_expected(expected, output)
    if tiny:
        planted_bugs.check_sensitivity(config, weights, cases, gap)


def draw_tiny(recipe, attempt):
    folder = HERE / recipe.name
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = pathlib.Path(scratch, recipe.name)
        random_model.write_random_model(recipe, source, attempt)
        writers.write_tokenizer(recipe.tokenizer, source)  # GPTQModel needs one to load a model.
        writers.write_quantized(recipe.quantizers, source, folder, recipe.shard_size)
        writers.write_tokenizer(recipe.tokenizer, folder)
        write_expected(
            folder, source, folder, recipe.description, recipe.quantizers, recipe.longest_prompt
        )


def draw_until_sound(name, draw):
    """Draws other weights until they pass their checks."""
    for attempt in range(ATTEMPTS):
        try:
            return draw(attempt)
        except AssertionError as fault:
            print(f"{name}: {fault}", flush=True)
    raise AssertionError(f"{name}: none of {ATTEMPTS} draws passes")


def download(model):
    patterns = ["*config.json", "tokenizer.json", "model.safetensors"]
    return pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))


def make_real(model):
    source, output = download(model), HERE / model.partition("/")[2].lower()
    write_expected(source, source, output, f"{model} as published.", [], REAL_MODELS[model])


def make_real_quantized(parent):
    source, prompts = download(SMOLLM2), REAL_MODELS[SMOLLM2]
    for name, quantizer in (("nf4", Bnb()), ("mlx4", Mlx())):
        folder = parent / f"smollm2-{name}"
        writers.write_quantized([quantizer], source, folder)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(source / file, folder / file)
        write_expected(folder, source, folder, f"{SMOLLM2} in {name}.", [quantizer], prompts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", nargs="+", choices=[r.name for r in ALL_RECIPES], metavar="NAME")
    choice.add_argument("--real", choices=REAL_MODELS, help="expected values of a real model")
    choice.add_argument(
        "--real-quantized",
        type=pathlib.Path,
        metavar="FOLDER",
        help="write SmolLM2 in NF4 and in MLX 4-bit under FOLDER",
    )
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    if arguments.real:
        make_real(arguments.real)
        return
    if arguments.real_quantized:
        make_real_quantized(arguments.real_quantized)
        return
    major = int(transformers.__version__.partition(".")[0])
    for recipe in ALL_RECIPES:
        if arguments.only and recipe.name not in arguments.only:
            continue
        if recipe.transformers == major:
            draw_until_sound(recipe.name, functools.partial(draw_tiny, recipe))
        else:
            print(f"{recipe.name}: left for transformers {recipe.transformers}")


if __name__ == "__main__":
    main()
