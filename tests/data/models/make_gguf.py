"""Makes the GGUF test models and their expected values. See GGUF.md."""

import argparse
import functools
import json
import logging
import pathlib
import shutil
import tempfile

import gguf
import gguf_tools
import layouts
import make
import numpy
import planted_bugs
import random_model
import reference
import safetensors.torch
import tokenizers
import torch
import transformers
import writers
from gguf_recipes import GGUF_RECIPES, Gguf

HERE = pathlib.Path(__file__).parent
BLOCK_TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4"),
)


def write_tokenizer(recipe: Gguf, folder: pathlib.Path) -> None:
    """A GGUF file cannot say that every text gets a space, but only one that lacks it."""
    writers.write_tokenizer(recipe.model.tokenizer, folder)
    if recipe.model.tokenizer != "byte-fallback":
        return
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    scheme = "never" if recipe.model.family == "gemma4_text" else "first"
    tokenizer.normalizer = tokenizers.normalizers.Sequence([])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
        prepend_scheme=scheme, split=False
    )
    if scheme == "never":
        tokenizer.decoder = tokenizers.decoders.Sequence(
            [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback()]
        )
    tokenizer.save(str(folder / "tokenizer.json"))


def write_source(recipe: Gguf, folder: pathlib.Path, attempt: int) -> None:
    if recipe.source:
        shutil.copytree(HERE / recipe.source, folder)
    else:
        random_model.write_random_model(recipe.model, folder, attempt)
        write_tokenizer(recipe, folder)
    if recipe.mtp:
        file, layer = folder / "model.safetensors", HERE.parent / "drafters" / recipe.mtp
        tensors = safetensors.torch.load(file.read_bytes())
        tensors |= safetensors.torch.load_file(layer / "model_mtp.safetensors")
        safetensors.torch.save_file(tensors, file)


def draw_tiny(recipe: Gguf, attempt: int) -> None:
    folder = HERE / recipe.model.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        source = pathlib.Path(scratch, folder.name)
        write_source(recipe, source, attempt)
        gguf_tools.write(recipe, source, folder)
        tensors, formats = gguf_tools.read_weights(recipe, source, folder)
        config = json.loads((source / "config.json").read_text())
        config = config.get("text_config", config)
        tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    weights = layouts.assemble(tensors, config["model_type"])
    model = reference.build(config, weights)
    cases = list(reference.tiny_cases(model, tokenizer, recipe.model.longest_prompt))
    gap = reference.gap(reference.build(config, weights, torch.bfloat16), cases)
    named = sorted(layouts.separated(weights, model).items())
    expected = {
        "description": recipe.model.description,
        "producer": f"{make.versions(['transformers'])}, llama.cpp",
        "formats": formats,
        **({"mixture": True} if layouts.top_k(config) else {}),
        "bf16_gap": gap,
        "cases": cases,
        "fingerprints": {name: reference.fingerprint(w) for name, w in named},
    }
    make.save_expected(expected, folder)
    planted_bugs.check_sensitivity(config, weights, cases, gap)


def make_blocks() -> None:
    """Random bytes reach the codes, scales and codebook entries that a quantizer seldom picks."""
    generator = numpy.random.default_rng(0)
    writer = gguf.GGUFWriter(HERE.parent / "blocks.gguf", "blocks")
    for name in BLOCK_TYPES:
        kind = gguf.GGMLQuantizationType[name]
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        rows, columns = 64 if name.startswith("IQ3") else 8, 512
        count = rows * columns // block_weights
        blocks = generator.integers(256, size=(100 * count, block_bytes), dtype=numpy.uint8)
        # Only blocks of like sizes are kept, so that each counts in its row's fingerprint.
        with numpy.errstate(all="ignore"):
            sizes = numpy.abs(gguf.quants.dequantize(blocks, kind)).max(1)
        data = blocks[(sizes > 1) & (sizes < 100)][:count].reshape(rows, -1)
        assert data.size == count * block_bytes
        writer.add_tensor(name, data, raw_dtype=kind)
        decoded = torch.tensor(gguf.quants.dequantize(data, kind))
        writer.add_array(f"fingerprints.{name}", [reference.fingerprint(row) for row in decoded])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_real(file: pathlib.Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        converted = pathlib.Path(scratch, "bf16.gguf")
        gguf_tools.convert(make.download(make.SMOLLM2), converted, "bf16")
        gguf_tools.run("llama-quantize", converted, file, "Q4_K_M")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    names = [recipe.model.name for recipe in GGUF_RECIPES]
    choice.add_argument("--only", nargs="+", choices=[*names, "blocks"], metavar="NAME")
    choice.add_argument("--real", type=pathlib.Path, metavar="FILE", help="SmolLM2 in Q4_K_M")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    if arguments.real:
        make_real(arguments.real)
        return
    if not arguments.only or "blocks" in arguments.only:
        make_blocks()
    for name, recipe in zip(names, GGUF_RECIPES, strict=True):
        if not arguments.only or name in arguments.only:
            make.draw_until_sound(name, functools.partial(draw_tiny, recipe))


if __name__ == "__main__":
    main()
