"""The best figure that a GPU's memory and tensor cores allow, calculated for a shape in affine4.

A step takes the time to read the weights that it touches or to multiply by them, whichever is
longer, and then that of attention: reading the cache in decode, and arithmetic in prefill. The same
goes for a recurrent state: decode reads and writes it once, and prefill takes three products with
each of its elements for each token. The last layer's feed-forward network takes only the tokens
that are sampled.
"""

import math
from collections.abc import Mapping

from loads import OUTPUT_TOKENS, Load
from shape import Config, head_dim, recurrent_layers, weights

BYTES_PER_WEIGHT = 4.5 / 8
BYTES_PER_ACTIVATION = 2
BYTES_PER_STATE_ELEMENT = 4


def matrix_seconds(config: Config, tokens: int, sampled: int, gpu: Mapping[str, float]) -> float:
    chosen = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
    head = config["vocab_size"] * config["hidden_size"]
    read, products = head * BYTES_PER_WEIGHT, float(head * sampled)
    last_block = f"model.layers.{config['num_hidden_layers'] - 1}.mlp"
    for weight in weights(config):
        if weight.kind in ("linear", "router"):
            count, expert = math.prod(weight.shape), ".experts." in weight.module
            rows = sampled if weight.module.startswith(last_block) else tokens
            touched = 1 - (1 - chosen) ** rows  # By tokens that choose their experts independently.
            read += count * BYTES_PER_WEIGHT * (touched if expert else 1)
            products += count * rows * (chosen if expert else 1)
    return float(max(read / gpu["bytes_per_second"], 2 * products / gpu["flops_per_second"]))


def state_elements(config: Config) -> int:
    """Of one sequence."""
    keys = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    return sum(math.prod(config[key] for key in keys) for _ in recurrent_layers(config))


def roof(config: Config, load: Load, gpu: Mapping[str, float]) -> float:
    """In the load's unit. `gpu` is what `cuda_bench --roof` prints."""
    attention_layers = int(config["num_hidden_layers"]) - len(recurrent_layers(config))
    per_head = 2 * head_dim(config) * attention_layers  # A key and a value in each.
    if load.kind == "decode":
        positions = load.callers * (load.prompt_tokens + OUTPUT_TOKENS / 2)
        cache = positions * per_head * int(config["num_key_value_heads"]) * BYTES_PER_ACTIVATION
        states = 2 * load.callers * state_elements(config) * BYTES_PER_STATE_ELEMENT
        matrices = matrix_seconds(config, load.callers, load.callers, gpu)
        return load.callers / (matrices + (cache + states) / gpu["bytes_per_second"])
    tokens = load.callers * load.prompt_tokens
    products = tokens * load.prompt_tokens / 2 * per_head * int(config["num_attention_heads"])
    products += tokens * 3 * state_elements(config)
    matrices = matrix_seconds(config, tokens, load.callers, gpu)
    seconds = matrices + 2 * products / gpu["flops_per_second"]
    return {"ms": 1000 * seconds, "s": seconds, "tokens/s": tokens / seconds}[load.unit]
