"""Writes random weights of a shape for vLLM: compressed-tensors W4A16, with a bf16 head.

python -m peers.write_weights SHAPE FOLDER
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from shape import Config, Weight, is_hybrid, read_shape, weights

RANDOM = np.random.default_rng(0)
SCALE = 1e-3
VLLM_GROUP = 128


def peer_weights(config: Config) -> Iterator[Weight]:
    if is_hybrid(config):
        raise SystemExit(
            "a peer's weights can be written only for a shape without recurrent layers"
        )
    return weights(config)


def floats(weight: Weight) -> Any:
    if weight.kind == "norm":
        return np.ones(weight.shape, np.float32)
    deviation = 1 if weight.kind == "embedding" else weight.shape[1] ** -0.5
    return RANDOM.standard_normal(weight.shape, np.float32) * deviation


def codes(*shape: int) -> Any:
    """Bytes of two codes from 1 to 15, which are centred on the zero point."""
    low, high = RANDOM.integers(1, 16, (2, *shape), np.uint8)
    return low | high << 4


def write_for_vllm(config: Config, folder: Path) -> None:
    tensors = {}
    for weight in peer_weights(config):
        name = f"{weight.module}.weight"
        if weight.kind != "linear":
            tensors[name] = torch.from_numpy(floats(weight)).bfloat16()
            continue
        rows, columns = weight.shape
        tensors[f"{name}_packed"] = torch.from_numpy(codes(rows, columns // 2).view(np.int32))
        tensors[f"{name}_scale"] = torch.full((rows, columns // VLLM_GROUP), SCALE).bfloat16()
        tensors[f"{name}_shape"] = torch.tensor(weight.shape)
    scheme = {
        "num_bits": 4,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": VLLM_GROUP,
    }
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    write_for_vllm(read_shape(sys.argv[1]), Path(sys.argv[2]))
