"""Writes a LoRA adapter of every projection of a shape, as PEFT would, with random factors."""

import json
from pathlib import Path

from random_checkpoint import Tensor, normal_pattern, write_shard
from shape import Config, weights


def write_adapter(config: Config, rank: int, folder: Path) -> Path:
    tensors = []
    for weight in weights(config):
        if weight.kind != "linear" or ".experts." in weight.module:
            continue
        rows, columns = weight.shape
        for factor, shape in (("A", (rank, columns)), ("B", (rows, rank))):
            name = f"base_model.model.{weight.module}.lora_{factor}.weight"
            tensors.append(
                Tensor(name, "BF16", shape, normal_pattern("BF16", 0.3 * shape[1] ** -0.5))
            )
    folder.mkdir(parents=True)
    write_shard(folder / "adapter_model.safetensors", tensors)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
