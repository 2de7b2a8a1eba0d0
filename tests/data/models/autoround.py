"""Has AutoRound write a checkpoint, or dequantize one.

It runs as a program of its own, since importing AutoRound patches transformers:

    autoround.py write SOURCE FOLDER OPTIONS
    autoround.py read FOLDER OUTPUT
"""

import json
import pathlib
import shutil
import sys
import tempfile

import auto_round
import safetensors.torch
import torch
from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
from auto_round.export.export_to_awq.utils import dequantize_gemm


def write(source, folder, options):
    options = json.loads(options)
    quantizer = auto_round.AutoRound(
        source,
        bits=4,
        group_size=options["group"],
        sym=options["symmetric"],
        layer_config={name: {"bits": bits} for name, bits in options["layers"].items()},
        iters=0,
        disable_opt_rtn=True,
        device_map="cpu",
        enable_torch_compile=False,
    )
    with tempfile.TemporaryDirectory() as scratch:
        quantizer.quantize_and_save(scratch, format=options["format"])
        (config,) = pathlib.Path(scratch).rglob("config.json")
        shutil.copytree(config.parent, folder, ignore=shutil.ignore_patterns(".cache"))


def read(folder, output):
    folder, weights = pathlib.Path(folder), {}
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    packing, group = settings["packing_format"], settings["group_size"]
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for module in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
        codes, zeros, scales = (tensors[module + k] for k in ("qweight", "qzeros", "scales"))
        rows, columns = scales.shape[1], len(scales) * group
        bits = 32 * codes.numel() // (rows * columns)
        if "awq" in packing:
            transposed = dequantize_gemm(codes, zeros, scales.float(), bits, group)
        else:
            kind = dynamic_import_quant_linear_for_packing(packing, bits, group, settings["sym"])
            layer = kind(bits, group, columns, rows, False)
            layer.qweight, layer.qzeros, layer.scales = codes, zeros, scales.float()
            transposed = layer(torch.eye(columns))
        weights[module + "weight"] = transposed.T.contiguous()
    safetensors.torch.save_file(weights, pathlib.Path(output, "model.safetensors"))


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])
