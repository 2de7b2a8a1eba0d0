"""Makes the test checkpoints and their expected values. See README.md."""

import argparse
import importlib.metadata
import json
import pathlib
import re
import shutil
import tempfile

import huggingface_hub
import reference
import tokenizers
import torch
import transformers
import writers
from recipes import RECIPES, Bnb, Mlx

HERE = pathlib.Path(__file__).parent
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_expected(folder, source, output, description, quantizers, tiny):
    """Describes the checkpoint in `folder`, which was quantized from the one in `source`."""
    weights, formats = writers.read_weights(folder, source)
    config = json.loads((source / "config.json").read_text())
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    find_cases = reference.tiny_cases if tiny else reference.real_cases
    cases = list(find_cases(reference.build(config, weights), tokenizer))
    gap = reference.gap(reference.build(config, weights, torch.bfloat16), cases)

    packages = ["transformers"]
    packages += ["bitsandbytes"] * any(isinstance(q, Bnb) for q in quantizers)
    packages += ["mlx", "mlx-lm"] * any(isinstance(q, Mlx) for q in quantizers)
    expected = {
        "description": description,
        "producer": ", ".join(f"{p} {importlib.metadata.version(p)}" for p in packages),
        "formats": formats,
        "bf16_gap": gap,
        "cases": cases,
    }
    if tiny:
        expected["fingerprints"] = {n: reference.fingerprint(w) for n, w in sorted(weights.items())}
    text = json.dumps(expected, indent=2)
    text = re.sub(r"\[\n[-+e\d.,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)
    output.mkdir(exist_ok=True)
    (output / "expected.json").write_text(text + "\n")
    margin = min(min(case["greedy_margins"]) for case in cases)
    print(f"{output.name}: bf16 gap {gap}, least margin {margin}", flush=True)
    if tiny:
        reference.check_sensitivity(config, weights, cases, gap)


def make_tiny(recipe):
    folder = HERE / recipe.name
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = pathlib.Path(scratch, recipe.name)
        writers.write_random_model(recipe, source)
        writers.write_quantized(recipe.quantizers, source, folder, recipe.shard_size)
        writers.write_tokenizer(recipe.tokenizer, folder)
        write_expected(folder, source, folder, recipe.description, recipe.quantizers, tiny=True)


def make_real(quantized_parent):
    patterns = ["*config.json", "tokenizer.json", "model.safetensors"]
    source = pathlib.Path(huggingface_hub.snapshot_download(REAL_MODEL, allow_patterns=patterns))
    if quantized_parent is None:
        output = HERE / "smollm2-135m-instruct"
        write_expected(source, source, output, f"{REAL_MODEL} as published.", [], tiny=False)
        return
    for name, quantizer in (("nf4", Bnb()), ("mlx4", Mlx())):
        folder = quantized_parent / f"smollm2-{name}"
        writers.write_quantized([quantizer], source, folder)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(source / file, folder / file)
        write_expected(folder, source, folder, f"{REAL_MODEL} in {name}.", [quantizer], tiny=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", nargs="+", choices=[r.name for r in RECIPES], metavar="NAME")
    choice.add_argument("--real", action="store_true", help=f"expected values of {REAL_MODEL}")
    choice.add_argument(
        "--real-quantized",
        type=pathlib.Path,
        metavar="FOLDER",
        help="write that model in NF4 and in MLX 4-bit under FOLDER",
    )
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    if arguments.real or arguments.real_quantized:
        make_real(arguments.real_quantized)
        return
    major = int(transformers.__version__.partition(".")[0])
    for recipe in RECIPES:
        if arguments.only and recipe.name not in arguments.only:
            continue
        if recipe.transformers == major:
            make_tiny(recipe)
        else:
            print(f"{recipe.name}: left for transformers {recipe.transformers}")


if __name__ == "__main__":
    main()
