"""The tiny models in FP8, int8 and NVFP4, and in their relatives."""

from family_recipes import K_EQ_V, MIXTURE, LongRecipe, gemma3, gemma4, mixtral, qwen
from hybrid_recipes import VISION, Dense, Mixture, dense, mixture
from recipes import Compressed, Fp8, Mlx, ModelOpt, Recipe, tied

# The settings of ModelOpt's quantizers.
E4M3 = {"num_bits": (4, 3), "axis": None}
NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
MX_BLOCKS = {-1: 32, "type": "dynamic", "scale_bits": (8, 0)}

FLOAT_RECIPES = (
    Recipe(
        "qwen3-fp8",
        "Qwen3 as Qwen publishes it: FP8 in blocks of 128 with bf16 scales, the last ones short.",
        5,
        "qwen3",
        tied(192, 160, 2, 1, 64),
        (Fp8((128, 128), "bfloat16"),),
        uneven=True,
    ),
    Mixture(
        "qwen3.5-moe-fp8",
        "Multimodal Qwen3.5-MoE in fused FP8 banks with E8M0 scales. A block spans gate and up.",
        config=mixture(64, 64, moe_intermediate_size=96, num_experts=3),
        quantizers=(Fp8((64, 32), "float8_e8m0fnu"),),
        vision=VISION,
        fused=True,
        uneven=True,
    ),
    Mixture(
        "qwen3.5-moe-nvfp4",
        "Qwen3.5-MoE from ModelOpt: NVFP4 experts and head, and per-tensor FP8 for the rest.",
        config=mixture(128, 64, tie_word_embeddings=False),
        embedding_deviation=0.3,
        quantizers=(
            ModelOpt(
                {
                    "*self_attn.*weight_quantizer": E4M3,
                    "*self_attn.*input_quantizer": E4M3,
                    "*linear_attn.in_proj_[qz]*weight_quantizer": E4M3,
                    "*linear_attn.out_proj.weight_quantizer": E4M3,
                    "*experts*weight_quantizer*": NVFP4,
                    "*shared_expert.*weight_quantizer": NVFP4,
                    "lm_head.weight_quantizer": NVFP4,
                    "*[kv]_bmm_quantizer": E4M3,
                }
            ),
        ),
        uneven=True,
    ),
    Dense(
        "qwen3.5-nvfp4",
        "Qwen3.5 from compressed-tensors: an NVFP4 MLP, and per-row FP8 for the rest and the head.",
        config=dense(64, 64, tie_word_embeddings=False),
        quantizers=(
            Compressed(
                {
                    r"re:.*layers\.0\.mlp\.\w+$": "NVFP4",
                    r"re:.*(attn\.\w*proj(_qkv|_z)?|\.1\.mlp\.\w+_proj|lm_head)$": "FP8_DYNAMIC",
                },
                head=True,
            ),
        ),
        uneven=True,
    ),
    Recipe(
        "llama-fp8",
        "Llama from ModelOpt: FP8 by block and by row, MXFP8, int8 and MXFP4.",
        5,
        "llama",
        tied(128, 128, 2, 1, 64),
        (
            ModelOpt(
                {
                    "*mlp.*weight_quantizer": {
                        "num_bits": (4, 3),
                        "block_sizes": {-1: 64, -2: 64},
                    },
                    "*0.self_attn.*weight_quantizer": {"num_bits": (4, 3), "axis": 0},
                    "*1.self_attn.*weight_quantizer": {
                        "num_bits": (4, 3),
                        "block_sizes": MX_BLOCKS,
                    },
                    "*0.self_attn.o_proj.weight_quantizer": {"num_bits": 8, "axis": 0},
                    "*1.self_attn.o_proj.weight_quantizer": {
                        "num_bits": (2, 1),
                        "block_sizes": MX_BLOCKS,
                    },
                }
            ),
        ),
        uneven=True,
    ),
    LongRecipe(
        "gemma3-fp8",
        "Gemma 3 from compressed-tensors: FP8 by tensor and by block, and MXFP8.",
        5,
        "gemma3_text",
        gemma3(64, 128, 2, 1, 64, sliding_window=24, query_pre_attn_scalar=40),
        (
            Compressed(
                {
                    r"re:.*\.[qk]_proj$": "FP8",
                    r"re:.*\.[vo]_proj$": "MXFP8",
                    r"re:.*mlp\.\w+_proj$": {
                        "num_bits": 8,
                        "type": "float",
                        "strategy": "block",
                        "block_structure": [16, 32],
                    },
                }
            ),
        ),
        uneven=True,
    ),
    LongRecipe(
        "mixtral-w8a8",
        "Mixtral with attention and each expert in compressed-tensors' W8A8.",
        5,
        "mixtral",
        mixtral(64, 32, 2, 1, 64, tie_word_embeddings=True),
        (Compressed({"Linear": "W8A8"}),),
    ),
    LongRecipe(
        "qwen3-moe-nvfp4",
        "Qwen3-MoE from compressed-tensors: each expert in NVFP4, and attention in MXFP4.",
        5,
        "qwen3_moe",
        qwen(128, 128, 2, 1, 64, experts=4, top_k=2, tie_word_embeddings=True),
        (Compressed({r"re:.*experts.*_proj$": "NVFP4A16", r"re:.*attn\.\w+_proj$": "MXFP4"}),),
        uneven=True,
    ),
    LongRecipe(
        "gemma4-moe-nvfp4",
        "Gemma 4 in MLX's NVFP4: a global scale for each expert, and none for the embedding.",
        5,
        "gemma4_text",
        gemma4(64, 64, 2, 2, 64, global_head_dim=128, **K_EQ_V, **MIXTURE),
        (Mlx(((4, 16),), mode="nvfp4"),),
        uneven=True,
    ),
    Mixture(
        "qwen3.5-moe-mxfp8",
        "Multimodal Qwen3.5-MoE in MLX's MXFP8, with stacked experts and the embedding.",
        config=mixture(64, 64),
        quantizers=(Mlx(((8, 32),), mode="mxfp8"),),
        vision=VISION,
        fused=True,
    ),
)
