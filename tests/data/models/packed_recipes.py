"""The tiny models in AWQ, GPTQ, AutoRound, compressed-tensors and MXFP4."""

from family_recipes import LongRecipe, mixtral, qwen
from recipes import AutoRound, Compressed, Gptq, Mlx, Recipe, shape, tied

MXFP4 = Mlx(((4, 32),), mode="mxfp4")


def grouped(bits, group, **more):
    return {"num_bits": bits, "strategy": "group", "group_size": group, **more}


PACKED_RECIPES = (
    Recipe(
        "llama-awq",
        "Llama in f16 and AWQ, with groups of 128.",
        5,
        "llama",
        tied(128, 256, 4, 2, 64),
        (Gptq("gemm", 4, 128),),
        dtype="float16",
        extreme_zeros=True,
    ),
    LongRecipe(
        "qwen3-moe-awq",
        "Qwen3-MoE with each expert in AWQ, and bf16 scales.",
        5,
        "qwen3_moe",
        qwen(128, 128, 2, 1, 64, experts=4, top_k=2, tie_word_embeddings=True),
        (Gptq("gemm", 4, 64),),
        extreme_zeros=True,
    ),
    Recipe(
        "llama-gptq",
        "Llama in asymmetric GPTQ with act-order, and v1 zero points, of which some are 0.",
        5,
        "llama",
        shape(128, 256, 4, 2, 64),
        (Gptq("gptq", 4, 64, act_order=True),),
        extreme_zeros=True,
    ),
    Recipe(
        "qwen2-gptq-v2",
        "Qwen2 in asymmetric GPTQ with v2 zero points, biases, and one group a row.",
        5,
        "qwen2",
        tied(128, 192, 4, 2, 32, vocab_size=448),  # Room for the padding token that Qwen2 adds.
        (Gptq("gptq_v2", 4, -1),),
        extreme_zeros=True,
    ),
    Recipe(
        "mistral-gptq8",
        "Mistral in f16 and symmetric 8-bit GPTQ, with v1 zero points.",
        5,
        "mistral",
        tied(128, 128, 2, 1, 64, sliding_window=24),
        (Gptq("gptq", 8, 64, symmetric=True),),
        dtype="float16",
        tokenizer="byte-fallback",
    ),
    LongRecipe(
        "qwen3-moe-gptq",
        "Qwen3-MoE in symmetric GPTQ, with another act-order in each expert.",
        5,
        "qwen3_moe",
        qwen(128, 128, 2, 1, 64, experts=4, top_k=2, tie_word_embeddings=True),
        (Gptq("gptq", 4, 32, symmetric=True, act_order=True),),
    ),
    Recipe(
        "qwen2-autoround",
        "Qwen2 in AutoRound's GPTQ packing, with negative scales, and layers of 8 and 16 bits.",
        5,
        "qwen2",
        tied(64, 128, 2, 1, 32, vocab_size=448),
        (AutoRound("auto_round", 32, True, {"k_proj": 8, "model.layers.1.mlp.up_proj": 16}),),
    ),
    Recipe(
        "mistral-autoround",
        "Mistral in AutoRound's AWQ packing.",
        5,
        "mistral",
        tied(64, 128, 2, 1, 64, sliding_window=24),
        (AutoRound("auto_round:auto_awq", 64, False),),
    ),
    Recipe(
        "qwen3-autoround",
        "Qwen3 in AutoRound's own packing, whose zero points are those of GPTQ v2.",
        5,
        "qwen3",
        tied(64, 128, 2, 1, 32, vocab_size=448),
        (AutoRound("auto_round", 32, False, {"down_proj": 8}),),
    ),
    Recipe(
        "llama-w4a16",
        "Llama in asymmetric 4-bit compressed-tensors, with group act-order.",
        4,
        "llama",
        tied(128, 256, 4, 2, 64),
        (Compressed({"Linear": grouped(4, 64, symmetric=False, actorder="group")}),),
        extreme_zeros=True,
    ),
    Recipe(
        "qwen3-w8a16",
        "Qwen3 in 8-bit compressed-tensors: symmetric rows in attention, asymmetric groups after.",
        5,
        "qwen3",
        tied(128, 128, 2, 1, 64),
        (
            Compressed(
                {
                    r"re:.*self_attn\.\w+_proj$": {"num_bits": 8, "strategy": "channel"},
                    r"re:.*mlp\.\w+_proj$": grouped(8, 64, symmetric=False),
                }
            ),
        ),
        extreme_zeros=True,
    ),
    LongRecipe(
        "mixtral-w4a16",
        "Mixtral with each expert in symmetric 4-bit compressed-tensors.",
        4,
        "mixtral",
        mixtral(128, 64, 2, 1, 64, tie_word_embeddings=True),
        (Compressed({"Linear": grouped(4, 32)}),),
    ),
    Recipe(
        "llama-mxfp4",
        "Llama in MLX's MXFP4, embedding and head included.",
        4,
        "llama",
        shape(128, 256, 4, 2, 64),
        (MXFP4,),
    ),
    LongRecipe(
        "qwen3-moe-mxfp4",
        "Qwen3-MoE in MLX's MXFP4: stacked experts, a tied head, and an 8-bit affine router.",
        4,
        "qwen3_moe",
        qwen(128, 128, 2, 1, 64, experts=4, top_k=2, rope_theta=1e6, tie_word_embeddings=True),
        (MXFP4,),
    ),
)
