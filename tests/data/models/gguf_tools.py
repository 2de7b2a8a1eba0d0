"""Runs llama.cpp's tools, and reads back the weights of the files that they write."""

import pathlib
import re
import runpy
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from unittest import mock

import gguf
import numpy
import safetensors.torch
import torch
from gguf_recipes import Gguf

# Numbered weights start above any real one, and stay whole numbers in fp32.
FIRST_NUMBER, LAST_NUMBER = 1 << 20, 1 << 24


def convert(source: pathlib.Path, file: pathlib.Path, kind: str, flags: Sequence[str] = ()) -> None:
    arguments = ["", str(source), "--outfile", str(file), "--outtype", kind, *flags]
    with mock.patch.object(sys, "argv", arguments):
        runpy.run_module("convert_hf_to_gguf", run_name="__main__")


def convert_tiny(source: pathlib.Path, file: pathlib.Path, kind: str, flags: Sequence[str]) -> None:
    """The converter knows a regex by the ids of a sample, and so not in a tiny vocabulary."""
    with mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value="gpt-2"):
        convert(source, file, kind, flags)


def run(*command: object, cwd: pathlib.Path | None = None) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False, cwd=cwd)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace")[-2000:])


def write_even_importances(model: pathlib.Path, file: pathlib.Path) -> None:
    """IQ3_XXS needs an importance matrix. This one is in llama-imatrix's older format."""
    matrices = [t for t in gguf.GGUFReader(model).tensors if len(t.shape) == 2]
    with file.open("wb") as output:
        output.write(struct.pack("<i", len(matrices)))
        for tensor in matrices:
            name, columns = tensor.name.encode(), int(tensor.shape[0])
            output.write(struct.pack(f"<i{len(name)}sii", len(name), name, 1, columns))
            output.write(numpy.ones(columns, numpy.float32).tobytes())


def write(recipe: Gguf, source: pathlib.Path, folder: pathlib.Path) -> None:
    """Writes model.gguf, or its shards."""
    with tempfile.TemporaryDirectory() as name:
        scratch = pathlib.Path(name)
        file = scratch / "bf16.gguf"
        convert_tiny(source, file, "bf16", recipe.converter_flags)
        if recipe.preset != "BF16":
            flags = []
            for pattern, kind in recipe.types.items():
                is_embedding = pattern == "token_embd"
                flags += ["--token-embedding-type", kind] * is_embedding
                flags += ["--tensor-type", f"{pattern}={kind}"] * (not is_embedding)
            if "iq3_xxs" in recipe.types.values():
                write_even_importances(file, scratch / "even.dat")
                flags += ["--imatrix", "even.dat"]  # The file records this path.
            packed = scratch / "packed.gguf"
            run("llama-quantize", *flags, file, packed, recipe.preset, 1, cwd=scratch)
            file = packed
        if recipe.shard_tensors:
            count = recipe.shard_tensors
            run("llama-gguf-split", "--split-max-tensors", count, file, folder / "model")
        else:
            shutil.copyfile(file, folder / "model.gguf")


def read_weights(
    recipe: Gguf, source: pathlib.Path, folder: pathlib.Path
) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Returns the source's tensors with their matrices as `folder` has them, and their formats.

    The converter itself shows where it puts each weight: it is run again on a copy of the model
    whose weights are their own numbers.
    """
    file = source / "model.safetensors"
    tensors = {name: tensor.float() for name, tensor in safetensors.torch.load_file(file).items()}
    sizes = {
        name: tensor.numel()
        for name, tensor in tensors.items()
        if tensor.dim() > 1 and not re.search(r"conv1d|^mtp\.|vision|_bias$", name)
    }

    def filled(values: torch.Tensor) -> dict[str, torch.Tensor]:
        pieces = zip(sizes, values.split(list(sizes.values())), strict=True)
        return tensors | {name: part.reshape(tensors[name].shape).clone() for name, part in pieces}

    values = torch.full([sum(sizes.values())], torch.nan)
    assert FIRST_NUMBER + len(values) <= LAST_NUMBER
    stored = {t.name: t for f in folder.glob("*.gguf") for t in gguf.GGUFReader(f).tensors}
    formats = set()
    with tempfile.TemporaryDirectory() as scratch:
        numbered = shutil.copytree(source, pathlib.Path(scratch, source.name))
        numbers = FIRST_NUMBER + torch.arange(len(values), dtype=torch.float32)
        safetensors.torch.save_file(filled(numbers), numbered / file.name)
        convert_tiny(numbered, numbered / "numbers.gguf", "f32", recipe.converter_flags)
        for places in gguf.GGUFReader(numbered / "numbers.gguf").tensors:
            if places.data.min() < FIRST_NUMBER:
                continue
            tensor = stored[places.name]
            decoded = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
            indices = torch.tensor(places.data).flatten().long() - FIRST_NUMBER
            values[indices] = torch.tensor(decoded).flatten()
            formats.add(tensor.tensor_type.name.lower())
    assert values.isfinite().all(), "the converter has dropped a matrix"
    return filled(values), sorted(formats)
