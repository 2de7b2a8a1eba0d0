"""The tiny Qwen3.5 models, most of whose layers are recurrent."""

import functools

from family_recipes import LongRecipe
from packed_recipes import MXFP4, grouped
from recipes import YARN, Bnb, Compressed, Gptq, Mlx, shape

Dense = functools.partial(LongRecipe, transformers=5, family="qwen3_5_text")
Mixture = functools.partial(LongRecipe, transformers=5, family="qwen3_5_moe_text")

VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "patch_size": 2,
    "spatial_merge_size": 1,
    "out_hidden_size": 16,
    "num_position_embeddings": 4,
}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}


def dense(hidden, head_dim, recurrent=(2, 8, 16), layers=3, interval=3, **more):
    """`recurrent` is the key heads, the value heads, and their size."""
    common = {
        "num_hidden_layers": layers,
        "full_attention_interval": interval,  # mlx-lm reads this, and transformers the next.
        "layer_types": [
            "linear_attention" if (layer + 1) % interval else "full_attention"
            for layer in range(layers)
        ],
        "linear_num_key_heads": recurrent[0],
        "linear_num_value_heads": recurrent[1],
        "linear_key_head_dim": recurrent[2],
        "linear_value_head_dim": recurrent[2],
        "rope_parameters": ROPE,
        "tie_word_embeddings": True,
    }
    return shape(hidden, 64, 2, 1, head_dim, **(common | more))


def mixture(*sizes, layers=2, interval=2, **more):
    experts = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    }
    config = dense(*sizes, layers=layers, interval=interval, **(experts | more))
    del config["intermediate_size"]
    return config


HYBRID_RECIPES = (
    Dense(
        "qwen3.5-bf16",
        "Qwen3.5 with a recurrent layer on each side of its gated attention.",
        config=dense(64, 64, interval=2, tie_word_embeddings=False),
    ),
    Mixture(
        "qwen3.5-moe-bf16",
        "Multimodal Qwen3.5-MoE as published: sharded, with fused experts and a shared one.",
        config=mixture(64, 64),
        vision=VISION,
        fused=True,
        shard_size="250KB",
    ),
)
