#!/usr/bin/env python3
"""Writes a GGUF file of a shape, which both nibble and llama.cpp load. It needs `pip install gguf`.

  bench/random_gguf.py SHAPE q4_k_m|q4_0 FILE

q4_k_m gives each tensor the type that llama-quantize would, and q4_0 gives all of them Q4_0. The
codes are uniformly random, which serves for timing and says nothing of accuracy.
"""

import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from shape import Config, Weight, byte_level_tokens, head_dim, is_hybrid, read_shape, weights

Type = gguf.GGMLQuantizationType
MIXES = ("q4_k_m", "q4_0")
RANDOM = np.random.default_rng(0)
DISTINCT_BLOCKS = 65_521  # A prime, so that the rows of a matrix differ.


def type_of(weight: Weight, config: Config, mix: str) -> Any:
    if mix == "q4_0":
        return Type.Q4_0
    if weight.kind == "head" or (weight.kind == "embedding" and config.get("tie_word_embeddings")):
        return Type.Q6_K
    if found := re.fullmatch(r"model\.layers\.(\d+)\..*\.(v|down)_proj", weight.module):
        layer, layers = int(found[1]), config["num_hidden_layers"]
        if not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2:
            return Type.Q6_K
    return Type.Q4_K


def half(value: float) -> Any:
    return np.array([value], np.float16).view(np.uint8)


def blocks_of(kind: Any, shape: tuple[int, ...], deviation: float) -> Any:
    """Weights with a mean near zero, and about this deviation."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = RANDOM.integers(0, 256, (DISTINCT_BLOCKS, block_bytes), np.uint8)
    if kind == Type.Q4_0:
        blocks[:, :2] = half(deviation / 4.6)
        blocks[::2, 1] ^= 0x80
    elif kind == Type.Q4_K:
        # Each group's minimum equals its scale, and m is 7.5 times d.
        blocks[:, :2], blocks[:, 2:4] = half(deviation / 170), half(7.5 * deviation / 170)
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = blocks[:, 12:16] % 16 * 17
    else:
        blocks[:, 208:] = half(deviation / 1370)
    count = math.prod(shape) // block_weights
    return np.resize(blocks, (count, block_bytes)).reshape(*shape[:-1], -1)


def with_stacked_experts(config: Config) -> Iterator[Weight]:
    for weight in weights(config):
        expert = re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", weight.module)
        if not expert:
            yield weight
        elif expert[2] == "0":
            yield Weight("linear", expert[1] + expert[3], (config["num_experts"], *weight.shape))


def add_keys(writer: Any, config: Config) -> None:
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
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    tokens, merges = byte_level_tokens(config["vocab_size"] - 1)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*tokens, "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL])
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_eos_token_id(len(tokens))


def write_gguf(config: Config, mix: str, path: Path) -> None:
    if is_hybrid(config):
        raise SystemExit("a GGUF file can be written only for a shape without recurrent layers")
    architecture = gguf.MODEL_ARCH.QWEN3MOE if "num_experts" in config else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    add_keys(writer, config)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for weight in with_stacked_experts(config):
        name, deviation = f"{names.get_name(weight.module)}.weight", weight.shape[-1] ** -0.5
        if weight.kind == "norm":
            writer.add_tensor(name, np.ones(weight.shape, np.float32))
        elif weight.kind == "router":
            writer.add_tensor(name, RANDOM.standard_normal(weight.shape, np.float32) * deviation)
        else:
            # The embedding dominates the residual stream, so that tokens choose different experts.
            deviation = 1 if weight.kind == "embedding" else deviation / 4
            kind = type_of(weight, config, mix)
            writer.add_tensor(name, blocks_of(kind, weight.shape, deviation), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[2] not in MIXES:
        raise SystemExit(__doc__)
    write_gguf(read_shape(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
