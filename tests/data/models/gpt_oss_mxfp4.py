"""Has MLX pack gpt-oss's experts as the published checkpoint does, and transformers read them."""

import json
import pathlib
import shutil
from collections.abc import Iterator

import mlx.core as mx
import numpy
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def write(source: pathlib.Path, folder: pathlib.Path) -> None:
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        by_row = mx.array(tensors.pop(name).mT.float().contiguous().numpy())
        codes, scales = (numpy.array(x) for x in mx.quantize(by_row, 32, 4, mode="mxfp4"))
        tensors[name + "_blocks"] = torch.tensor(codes.view(numpy.uint8)).unflatten(-1, (-1, 16))
        tensors[name + "_scales"] = torch.tensor(scales)
    shutil.copytree(source, folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def dequantize(tensors: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor, str, int]]:
    """The name, fp32 values, format and bits of each bank."""
    for key, codes in tensors.items():
        if (name := key.removesuffix("_blocks")) != key:
            scales = tensors[name + "_scales"]
            yield name, convert_moe_packed_tensors(codes, scales, dtype=torch.float32), "mxfp4", 4
