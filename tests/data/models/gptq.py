"""Has GPTQModel write and dequantize GPTQ and AWQ. It patches torch, so this is its own process.

gptq.py write SOURCE FOLDER OPTIONS   OPTIONS is a recipes.Gptq in JSON.
gptq.py read FOLDER OUTPUT            Writes the packed matrices in fp32.
"""

import json
import os
import pathlib
import re
import sys

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

import act_order
import safetensors.torch
import torch
from gptqmodel import BACKEND, GPTQModel
from gptqmodel.nn_modules.qlinear import BaseQuantLinear
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
from gptqmodel.quantization.config import AWQConfig, GPTQConfig
from gptqmodel.quantization.quantizer import Quantizer
from gptqmodel.utils.model import find_modules, make_quant, pack_module
from recipes import Gptq

BACKENDS = {"awq": BACKEND.AWQ_TORCH, "gptq": BACKEND.GPTQ_TORCH}
PACKED = ("_proj", "in_proj_qkv", "in_proj_z")  # As GPTQModel chooses when it calibrates.


def round_to_nearest(name, linear, config, scale_dtype):
    """Moves the weights onto a grid, as calibration leaves them, and gives that grid."""
    columns = linear.in_features
    group = columns if config.group_size == -1 else config.group_size
    indices = act_order.group_indices(name, columns, group, config.desc_act)
    weight = linear.weight.float()
    quantizer = Quantizer(config)
    quantizer.configure(perchannel=True)
    quantizer.find_params(act_order.by_group(weight, indices).flatten(0, 1), weight=True)
    scales = quantizer.scale.reshape(len(weight), -1).to(scale_dtype)
    zeros = quantizer.zero.reshape(len(weight), -1)
    scale, zero = scales[:, indices].float(), zeros[:, indices]
    codes = ((weight / scale).round() + zero).clamp(0, 2**config.bits - 1)
    linear.weight.data = scale * (codes - zero)
    return scales, zeros, indices


def write(source, folder, options):
    options = Gptq(**json.loads(options))
    awq = options.format == "gemm"
    config = (AWQConfig if awq else GPTQConfig)(
        format=options.format,
        bits=options.bits,
        group_size=options.group,
        sym=options.symmetric,
        desc_act=options.act_order,
        dynamic=options.skip and {f"-:{options.skip}": {}},
        pack_impl="original",  # The others compile an extension first.
        offload_to_disk=False,
    )
    dtype = getattr(torch, json.loads(pathlib.Path(source, "config.json").read_text())["dtype"])
    wrapper = GPTQModel.load(source, config, device="cpu", dtype=dtype)
    linears = {
        name: module
        for name, module in find_modules(wrapper.model).items()
        if name.endswith(PACKED) and not (options.skip and re.match(options.skip, name))
    }
    wrapper.qlinear_kernel = make_quant(
        wrapper.model,
        config,
        linears,
        BACKENDS[config.method],
        wrapper.lm_head,
        pack=True,
        device=config.device,
    )
    packed = find_modules(wrapper.model, [BaseQuantLinear])
    for name, linear in linears.items():
        grid = round_to_nearest(name, linear, config, dtype if awq else torch.float16)
        pack_module(
            name, packed, *grid, linears, wrapper.qlinear_kernel, None, quantize_config=config
        )
    wrapper.quantized, wrapper.tokenizer = True, None
    wrapper.save(folder)


def read(folder, output):
    config = json.loads(pathlib.Path(folder, "quantize_config.json").read_text())
    method = config["quant_method"]
    stored = safetensors.torch.load_file(pathlib.Path(folder, "model.safetensors"))
    wrapper = GPTQModel.load(folder, device="cpu", backend=BACKENDS[method], dtype=torch.float16)
    weights = {}
    for name, module in find_modules(wrapper.model, [BaseQuantLinear]).items():
        module.scales = stored[name + ".scales"].float()  # Loading may have rounded them.
        if method == "awq":
            weight = dequantize_gemm(
                module.qweight, module.qzeros, module.scales, module.bits, module.group_size
            )
        else:
            weight = module.dequantize_weight()
        assert weight.dtype == torch.float32
        weights[name + ".weight"] = weight.T.contiguous()
    safetensors.torch.save_file(weights, pathlib.Path(output, "model.safetensors"))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    {"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])
