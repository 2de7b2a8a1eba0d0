"""The tiny mixtures of experts and Gemma models."""

import functools

from recipes import Bnb, Mlx, Recipe, shape, tied

# Three pages of 64 tokens leave every window here.
LongRecipe = functools.partial(Recipe, longest_prompt=270)

SLIDING, FULL = "sliding_attention", "full_attention"
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "patch_size": 4,
}
GEMMA3_VISION = {**VISION, "image_size": 64}
GEMMA4_VISION = {**VISION, "num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 8}


def qwen(*sizes, experts, top_k, **more):
    mixture = {"num_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": 64}
    return shape(*sizes, **{"norm_topk_prob": True, **mixture, **more})


def mixtral(*sizes, **more):
    return shape(*sizes, num_local_experts=4, num_experts_per_tok=2, **more)


def granite(*sizes, **more):
    return tied(
        *sizes,
        num_local_experts=5,
        num_experts_per_tok=3,
        embedding_multiplier=1.5,
        residual_multiplier=0.7,
        attention_multiplier=0.25,
        logits_scaling=3.0,
        **more,
    )


def gemma3(*sizes, **more):
    rope = {"rope_theta": 1e5, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    return tied(*sizes, sliding_window_pattern=2, rope_local_base_freq=1e3, **rope, **more)


def gemma4(*sizes, layer_types=(SLIDING, FULL), **more):
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e3}
    common = {
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": 1e4}, FULL: full},
        "sliding_window": 24,
        "final_logit_softcapping": 12.0,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 384,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
    }
    return tied(*sizes, **(common | more))


SHARING = {"layer_types": (SLIDING, SLIDING, FULL, SLIDING, FULL), "num_kv_shared_layers": 2}
K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MIXTURE = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}

FAMILY_RECIPES = (
    LongRecipe(
        "qwen3-moe-bf16",
        "Qwen3-MoE with a tensor for each expert, a dense first layer, and no renormalizing.",
        5,
        "qwen3_moe",
        qwen(64, 128, 2, 1, 64, experts=6, top_k=2, mlp_only_layers=[0], norm_topk_prob=False),
    ),
    LongRecipe(
        "qwen3-moe-nf4",
        "Qwen3-MoE with each expert in nested NF4, and a 4-bit router.",
        4,
        "qwen3_moe",
        qwen(128, 128, 2, 1, 64, experts=8, top_k=3, rope_theta=1e6, tie_word_embeddings=True),
        (Bnb(),),
    ),
    LongRecipe(
        "qwen3-moe-nf4-blob",
        "Qwen3-MoE in its second layer, each bank one NF4 blob whose nested groups span experts.",
        5,
        "qwen3_moe",
        qwen(64, 64, 2, 1, 64, experts=7, top_k=2, decoder_sparse_step=2),
        (Bnb(blobs=True),),
    ),
    LongRecipe(
        "qwen3-moe-affine4",
        "Qwen3-MoE in MLX's default format: stacked experts and an 8-bit router.",
        4,
        "qwen3_moe",
        qwen(128, 128, 2, 1, 128, experts=8, top_k=2, rope_theta=1e6),
        (Mlx(),),
    ),
    LongRecipe(
        "mixtral-bf16",
        "Mixtral with fused experts of width 48 under transformers 5's names, and a window.",
        5,
        "mixtral",
        mixtral(64, 48, 4, 2, 16, sliding_window=40),
        fused=True,
        tokenizer="byte-fallback",
    ),
    LongRecipe(
        "mixtral-nf4-mixed",
        "Mixtral with NF4, FP4 and bf16 among one layer's experts, and within an expert.",
        4,
        "mixtral",
        mixtral(64, 128, 2, 1, 64),
        (Bnb(), None, Bnb("fp4", nested=False), Bnb(nested=False)),
    ),
    LongRecipe(
        "mixtral-affine-all",
        "Mixtral stacked by MLX, with another width or group for each of gate, up and down.",
        4,
        "mixtral",
        mixtral(128, 128, 2, 1, 64),
        (Mlx(((4, 32), (3, 64), (6, 128), (5, 32), (8, 64), (2, 32), (4, 128))),),
    ),
    LongRecipe(
        "granite-moe-bf16",
        "GraniteMoE as published: fused experts, and all four multipliers.",
        4,
        "granitemoe",
        granite(64, 64, 2, 1, 32),
    ),
    LongRecipe(
        "granite-moe-nf4",
        "GraniteMoE under transformers 5's names, whose NF4 leaves the experts in bf16.",
        5,
        "granitemoe",
        granite(64, 64, 2, 1, 32),
        (Bnb(),),
        fused=True,
    ),
    LongRecipe(
        "granite-moe-affine4",
        "GraniteMoE in MLX's default format.",
        4,
        "granitemoe",
        granite(128, 64, 2, 1, 64),
        (Mlx(),),
    ),
    LongRecipe(
        "gemma3-bf16",
        "Gemma 3 with a rotation for each layer type, and a window of 24.",
        5,
        "gemma3_text",
        gemma3(64, 96, 4, 2, 32, sliding_window=24, query_pre_attn_scalar=20),
        tokenizer="byte-fallback",
    ),
    LongRecipe(
        "gemma3-nf4",
        "Multimodal Gemma 3 in nested NF4, with a window of 70.",
        4,
        "gemma3_text",
        gemma3(64, 128, 2, 1, 64, num_hidden_layers=3, sliding_window=70, query_pre_attn_scalar=40),
        (Bnb(),),
        vision=GEMMA3_VISION,
    ),
    LongRecipe(
        "gemma3-affine4",
        "Multimodal Gemma 3 as MLX converts it, with heads of 256.",
        4,
        "gemma3_text",
        gemma3(64, 128, 2, 1, 256, sliding_window=33, query_pre_attn_scalar=168),
        (Mlx(),),
        vision=GEMMA3_VISION,
    ),
    LongRecipe(
        "gemma4-bf16",
        "Gemma 4 with per-layer inputs, and two layers with shared KV and a doubled MLP.",
        5,
        "gemma4_text",
        gemma4(
            *(64, 32, 2, 1, 32),
            **SHARING,
            global_head_dim=16,
            hidden_size_per_layer_input=16,
            use_double_wide_mlp=True,
        ),
        per_layer_config=True,
        tokenizer="byte-fallback",
    ),
    LongRecipe(
        "gemma4-nf4",
        "Multimodal Gemma 4 in nested NF4, with heads of 256 and 512, and V taken from K.",
        5,
        "gemma4_text",
        gemma4(64, 128, 2, 2, 256, global_head_dim=512, **K_EQ_V),
        (Bnb(),),
        vision=GEMMA4_VISION,
    ),
    LongRecipe(
        "gemma4-affine4",
        "Multimodal Gemma 4 as MLX converts it, with shared KV and quantized per-layer inputs.",
        5,
        "gemma4_text",
        gemma4(64, 64, 2, 1, 64, **SHARING, global_head_dim=128, hidden_size_per_layer_input=64),
        (Mlx(),),
        vision=GEMMA4_VISION,
    ),
    LongRecipe(
        "gemma4-unified-nf4",
        "The text decoder of Gemma 4's unified models, in plain NF4.",
        5,
        "gemma4_unified_text",
        gemma4(64, 64, 2, 2, 32, global_head_dim=64, **K_EQ_V),
        (Bnb(nested=False),),
        per_layer_config=True,
    ),
    LongRecipe(
        "gemma4-moe-bf16",
        "Gemma 4 with fused experts beside the dense MLP, and V taken from K.",
        5,
        "gemma4_text",
        gemma4(64, 48, 2, 2, 16, global_head_dim=32, **K_EQ_V, **MIXTURE),
        per_layer_config=True,
    ),
    LongRecipe(
        "gemma4-moe-nf4",
        "Multimodal Gemma 4 with each bank one NF4 blob, and a 4-bit router.",
        5,
        "gemma4_text",
        gemma4(128, 64, 2, 2, 64, global_head_dim=128, **K_EQ_V, **MIXTURE),
        (Bnb(blobs=True),),
        vision=GEMMA4_VISION,
    ),
    LongRecipe(
        "gemma4-moe-affine4",
        "Gemma 4 with experts stacked by MLX, and heads of 256 and 512.",
        5,
        "gemma4_text",
        gemma4(64, 64, 2, 2, 256, global_head_dim=512, sliding_window=10, **K_EQ_V, **MIXTURE),
        (Mlx(),),
    ),
)
