"""Has NVIDIA's ModelOpt write checkpoints, and dequantizes them."""

import unittest.mock

import torch
import transformers

# ModelOpt calls this function on import, and this version of torch lacks it.
with unittest.mock.patch("torch.jit.script", lambda function: function, create=True):
    from modelopt.torch import export, quantization
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization import qtensor

FLOAT = torch.float32


def write(options, source, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    rules = [{"quantizer_name": name, "cfg": settings} for name, settings in options.rules.items()]
    config = {"algorithm": "max", "quant_cfg": [{"quantizer_name": "*", "enable": False}, *rules]}
    tokens = torch.arange(model.config.vocab_size).view(8, -1)
    quantization.quantize(model, config, lambda model: model(tokens))
    export.export_hf_checkpoint(model, export_dir=folder)


def dequantize_one(codes, scales, global_scale):
    shape = (len(codes), codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1))

    def decode(kind, **arguments):
        return kind(shape, FLOAT, codes).dequantize(FLOAT, **arguments)

    if global_scale is not None:
        nested = {"scale": scales, "double_scale": global_scale, "block_sizes": {-1: 16}}
        return decode(qtensor.NVFP4QTensor, **nested), "nvfp4", 4
    if codes.dtype == torch.uint8:
        return decode(qtensor.MXFP4QTensor, scale=scales, block_sizes={-1: 32}), "mxfp4", 4
    if codes.dtype == torch.int8:
        return from_quantized_weight(codes, scales, "int8_wo", FLOAT), "int8", 8
    if scales.dtype == torch.uint8:
        return decode(qtensor.MXFP8QTensor, scale=scales), "mxfp8", 8
    grid = scales[:, 0, :, 0] if scales.ndim == 4 else scales.reshape(-1, 1)
    block = {axis: shape[axis] // grid.shape[axis] for axis in (-2, -1)}
    return decode(qtensor.FP8QTensor, scale=grid, block_sizes=block), "fp8", 8


def dequantize(tensors):
    """The name, fp32 values, format and bits of each quantized matrix."""
    for name, codes in tensors.items():
        if (scales := tensors.get(name + "_scale")) is not None:
            yield name, *dequantize_one(codes, scales, tensors.get(name + "_scale_2"))
