"""Has transformers' conversions write FP8 in blocks, and dequantize it.

Its quantizer refuses to run without a GPU, and its conversions take only whole blocks. So they are
called here, on matrices that are padded with zeros.
"""

import json
import shutil
import types

import safetensors.torch
import torch
import transformers
from transformers.integrations import finegrained_fp8

QUANTIZED = ("_proj", "in_proj_qkv", "in_proj_z", "in_proj_qkvz")


def padded(matrix, block):
    rows, columns = matrix.shape[-2:]
    block = block or (rows, columns)
    return torch.nn.functional.pad(matrix.float(), (0, -columns % block[1], 0, -rows % block[0]))


def cropped(matrix, like):
    return matrix[..., : like.shape[-2], : like.shape[-1]].contiguous()


def write(options, source, folder):
    settings = transformers.FineGrainedFP8Config(
        activation_scheme="dynamic" if options.block else "static",
        weight_block_size=options.block,
        scale_fmt="ue8m0" if options.scales == "float8_e8m0fnu" else "float",
    )
    quantizer = finegrained_fp8.Fp8Quantize(types.SimpleNamespace(quantization_config=settings))
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    for name, weight in list(tensors.items()):
        if name.removesuffix(".weight").endswith(QUANTIZED) and "vision" not in name:
            packed = quantizer.convert({name: padded(weight, options.block)})
            tensors[name] = cropped(packed.pop(name), weight)
            tensors |= {key: s.to(getattr(torch, options.scales)) for key, s in packed.items()}
            if not options.block:
                scale = tensors[name + "_scale_inv"] = tensors[name + "_scale_inv"].squeeze()
                tensors[name.removesuffix("weight") + "activation_scale"] = torch.ones_like(scale)
    shutil.copytree(source, folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = settings.to_dict()
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def dequantize(tensors, settings):
    """The name, fp32 values, format and bits of each FP8 matrix or bank."""
    for name, codes in tensors.items():
        if (scales := tensors.get(name + "_scale_inv")) is not None:
            parts = {
                "weight": padded(codes, settings["weight_block_size"]),
                "weight_scale_inv": torch.atleast_2d(scales.float()),
            }
            weight = finegrained_fp8.Fp8Dequantize(None).convert(parts)["weight"]
            yield name, cropped(weight, codes), "fp8", 8
