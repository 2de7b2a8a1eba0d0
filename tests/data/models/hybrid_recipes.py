"""The tiny Qwen3.5 and Qwen3-Next models, most of whose layers are recurrent."""

import functools

from family_recipes import LongRecipe
from packed_recipes import MXFP4, grouped
from recipes import YARN, Bnb, Compressed, Fp8, Gptq, Mlx, shape

Dense = functools.partial(LongRecipe, transformers=5, family="qwen3_5_text")
Mixture = functools.partial(LongRecipe, transformers=5, family="qwen3_5_moe_text")
Next = functools.partial(LongRecipe, transformers=5, family="qwen3_next")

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


def dense(hidden, head_dim, recurrent=(2, 8, 16), layers=2, **more):
    """`recurrent` is the key heads, the value heads, and their size.

    The second layer has attention. After more recurrent ones, its faults would drown in rounding.
    """
    common = {
        "num_hidden_layers": layers,
        "full_attention_interval": 2,  # mlx-lm reads this, and transformers the next.
        "layer_types": ["linear_attention", "full_attention", "linear_attention"][:layers],
        "linear_num_key_heads": recurrent[0],
        "linear_num_value_heads": recurrent[1],
        "linear_key_head_dim": recurrent[2],
        "linear_value_head_dim": recurrent[2],
        "rope_parameters": ROPE,
        "tie_word_embeddings": True,
    }
    return shape(hidden, 64, 2, 1, head_dim, **(common | more))


def mixture(*sizes, **more):
    experts = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    }
    config = dense(*sizes, **(experts | more))
    del config["intermediate_size"]
    return config


def narrow_mixture(recurrent, experts, width, **more):
    """With few experts the chosen ones weigh nearly 1 in all, and norm_topk_prob would not show."""
    widths = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    return mixture(64, 32, recurrent, num_experts=experts, **more) | dict.fromkeys(widths, width)


HYBRID_RECIPES = (
    Dense(
        "qwen3.5-bf16",
        "Qwen3.5 with a recurrent layer on each side of its gated attention.",
        config=dense(64, 64, layers=3, tie_word_embeddings=False),
    ),
    Mixture(
        "qwen3.5-moe-bf16",
        "Multimodal Qwen3.5-MoE in bf16: sharded, with fused experts and a shared one.",
        config=mixture(64, 64),
        vision=VISION,
        fused=True,
        shard_size="250KB",
    ),
    Dense(
        "qwen3.5-affine4",
        "Multimodal Qwen3.5 as MLX converts it: shifted norms and transposed convolutions.",
        config=dense(128, 128, (2, 8, 32)),
        quantizers=(Mlx(),),
        vision=VISION,
    ),
    Mixture(
        "qwen3.5-moe-affine4",
        "Multimodal Qwen3.5-MoE as MLX converts it, with 8 bits for routers and shared gates.",
        config=mixture(128, 64, (4, 8, 16), tie_word_embeddings=False),
        embedding_deviation=0.3,  # So that its marks keep the routes clear of ties.
        quantizers=(Mlx(),),
        vision=VISION,
        fused=True,
    ),
    Dense(
        "qwen3.5-nf4",
        "Multimodal Qwen3.5 in nested NF4, with heads of 256 and YaRN.",
        config=dense(64, 256, (2, 8, 32), rope_parameters=ROPE | YARN),
        quantizers=(Bnb(),),
        vision=VISION,
    ),
    Mixture(
        "qwen3.5-moe-nf4",
        "Qwen3.5-MoE with each bank one NF4 blob, and a 4-bit gate for the shared expert.",
        config=mixture(64, 64),
        quantizers=(Bnb(blobs=True),),
    ),
    Dense(
        "qwen3.5-mxfp4",
        "Multimodal Qwen3.5 in MLX's MXFP4.",
        config=dense(64, 64),
        quantizers=(MXFP4,),
        vision=VISION,
    ),
    Mixture(
        "qwen3.5-moe-mxfp4",
        "Multimodal Qwen3.5-MoE in MLX's MXFP4, with 8-bit affine routers and shared gates.",
        config=mixture(64, 64),
        quantizers=(MXFP4,),
        vision=VISION,
        fused=True,
    ),
    Dense(
        "qwen3.5-awq",
        "Qwen3.5 in AWQ, with the projections of decay and strength in bf16.",
        config=dense(64, 64),
        quantizers=(Gptq("gemm", 4, 64),),
    ),
    Mixture(
        "qwen3.5-moe-awq",
        "Qwen3.5-MoE with each expert in AWQ, and the recurrent layer in bf16.",
        config=mixture(64, 64, vocab_size=448),  # Room for the padding token that Qwen adds.
        quantizers=(Gptq("gemm", 4, 32, skip=".*linear_attn"),),
    ),
    Dense(
        "qwen3.5-gptq",
        "Qwen3.5 in GPTQ with act-order, and the projections of decay and strength in bf16.",
        config=dense(64, 64),
        quantizers=(Gptq("gptq", 4, 32, symmetric=True, act_order=True),),
    ),
    Mixture(
        "qwen3.5-moe-gptq",
        "Qwen3.5-MoE with each expert in GPTQ, and all else in bf16.",
        config=mixture(64, 64, vocab_size=448),
        quantizers=(Gptq("gptq", 4, 64, symmetric=True, skip=".*(attn|shared_expert)"),),
    ),
    Dense(
        "qwen3.5-w4a16",
        "Qwen3.5 in asymmetric 4-bit compressed-tensors, with the recurrent layer in bf16.",
        config=dense(64, 64),
        quantizers=(
            Compressed({"Linear": grouped(4, 32, symmetric=False)}, ("re:.*linear_attn.*",)),
        ),
    ),
    Mixture(
        "qwen3.5-moe-w4a16",
        "Qwen3.5-MoE in 4-bit compressed-tensors, with the shared expert in bf16.",
        config=mixture(64, 64),
        quantizers=(Compressed({"Linear": grouped(4, 32)}, ("re:.*shared_expert.*",)),),
    ),
    Dense(
        "qwen3.5-w8a16",
        "Qwen3.5 in 8-bit compressed-tensors, with 3 value heads of 64, heads of 48, and biases.",
        config=dense(64, 48, (1, 3, 64), attention_bias=True),
        quantizers=(Compressed({"Linear": grouped(8, 32)}),),
    ),
    Mixture(
        "qwen3.5-moe-w8a16",
        "Qwen3.5-MoE in 8-bit compressed-tensors, by channel.",
        config=mixture(64, 64),
        quantizers=(Compressed({"Linear": {"num_bits": 8, "strategy": "channel"}}),),
    ),
    Next(
        "qwen3-next-bf16",
        "Qwen3-Next with joined projections, a dense first layer, and no renormalizing.",
        config=narrow_mixture((2, 6, 16), 8, 16, mlp_only_layers=[0], norm_topk_prob=False),
    ),
    Next(
        "qwen3-next-fp8",
        "Qwen3-Next in FP8 with blocks one head high and in_proj_ba in bf16, as Qwen has them.",
        config=narrow_mixture((2, 4, 16), 7, 16, decoder_sparse_step=2),
        quantizers=(Fp8((16, 32), "float32"),),
        uneven=True,
    ),
    Next(
        "qwen3-next-affine4",
        "Qwen3-Next as MLX converts it, with both joined projections in 4 bits.",
        config=narrow_mixture((2, 4, 16), 6, 32),
        quantizers=(Mlx(((4, 32),)),),
    ),
)
