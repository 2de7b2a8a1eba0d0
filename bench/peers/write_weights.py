"""Writes random 4-bit weights of a shape for a peer.

python -m peers.write_weights vllm SHAPE FOLDER     compressed-tensors W4A16, with a bf16 head
python -m peers.write_weights llama.cpp SHAPE FILE  GGUF, Q4_0 throughout
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from shape import Config, Weight, head_dim, is_hybrid, read_shape, weights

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
    # vLLM brings these, and a host that only runs llama.cpp need not have them.
    import torch
    from safetensors.torch import save_file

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


def with_stacked_experts(config: Config) -> Iterator[Weight]:
    for weight in peer_weights(config):
        expert = re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", weight.module)
        if not expert:
            yield weight
        elif expert[2] == "0":
            yield Weight("linear", expert[1] + expert[3], (config["num_experts"], *weight.shape))


def write_for_llama_cpp(config: Config, path: Path) -> None:
    is_mixture = "num_experts" in config
    architecture = gguf.MODEL_ARCH.QWEN3MOE if is_mixture else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim(config))
    writer.add_value_length(head_dim(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if is_mixture:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for weight in with_stacked_experts(config):
        name = f"{names.get_name(weight.module)}.weight"
        if weight.kind in ("norm", "router"):
            writer.add_tensor(name, floats(weight))
            continue
        # A Q4_0 block is an f16 scale and 32 codes.
        blocks = codes(*weight.shape[:-1], weight.shape[-1] // 32, 18)
        scale = np.array([0.25 if weight.kind == "embedding" else SCALE], np.float16)
        blocks[..., :2] = scale.view(np.uint8)
        rows = blocks.reshape(*weight.shape[:-1], -1)
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    writers = {"vllm": write_for_vllm, "llama.cpp": write_for_llama_cpp}
    if len(sys.argv) != 4 or sys.argv[1] not in writers:
        raise SystemExit(__doc__)
    writers[sys.argv[1]](read_shape(sys.argv[2]), Path(sys.argv[3]))


if __name__ == "__main__":
    main()
