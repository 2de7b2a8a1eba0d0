"""The tiny GGUF models. Between them they have every architecture and every type of block."""

import dataclasses

import family_recipes
import hybrid_recipes
import variant_recipes
from family_recipes import K_EQ_V, MIXTURE, SHARING, LongRecipe
from recipes import LLAMA3, YARN, Recipe, shape, tied


@dataclasses.dataclass(frozen=True)
class Gguf:
    """How llama.cpp's tools convert and quantize a random model."""

    model: Recipe
    preset: str = "Q8_0"  # llama-quantize's choice of types. With "BF16" it does not run.
    types: dict[str, str] = dataclasses.field(default_factory=dict)  # By a regex of tensor names.
    converter_flags: tuple[str, ...] = ()
    shard_tensors: int = 0  # If set, llama-gguf-split puts this many tensors in a shard.
    mtp: str | None = None  # The folder in ../drafters whose MTP layer the model gets.
    source: str | None = None  # The folder here that is converted in place of a random model.


GGUF_RECIPES = (
    Gguf(
        Recipe(
            "llama-gguf",
            "Llama 3.1 in Q4_K_M, in three shards, with its RoPE scaling as a tensor.",
            5,
            "llama",
            shape(256, 256, 4, 1, 64, rope_theta=500000.0, rope_scaling=LLAMA3),
        ),
        "Q4_K_M",
        shard_tensors=8,
    ),
    Gguf(
        LongRecipe(
            "mixtral-gguf",
            "Mixtral with joined q, k and v, and a SentencePiece vocabulary.",
            5,
            "mixtral",
            family_recipes.mixtral(64, 64, 4, 2, 16),
            tokenizer="byte-fallback",
        ),
        types={"attn_qkv": "q5_1", "gate_exps": "q4_0", "up_exps": "q5_0", "down_exps": "q4_1"},
        converter_flags=("--fuse-qkv",),
    ),
    Gguf(
        Recipe(
            "qwen2-gguf",
            "Qwen2 with YaRN and joined biases, in F16 and the types with blocks of 32.",
            5,
            "qwen2",
            tied(64, 128, 2, 1, 32, rope_scaling=YARN, vocab_size=400),  # Its class adds a token.
        ),
        types={"attn_qkv": "q4_1", "attn_output": "f16", "ffn_gate": "iq4_nl", "ffn_up": "mxfp4"},
        converter_flags=("--fuse-qkv",),
    ),
    Gguf(
        Recipe(
            "qwen3-gguf",
            "Qwen3 in the K-quants of 2, 3 and 5 bits, and the I-quants.",
            5,
            "qwen3",
            tied(256, 256, 2, 1, 64),
        ),
        types={
            "token_embd": "q5_k",
            "attn_q": "iq4_xs",
            "attn_k": "q3_k",
            "attn_v": "q5_k",
            "attn_output": "q4_0",
            "ffn_gate": "iq3_s",
            "ffn_up": "iq3_xxs",
            "ffn_down": "q2_k",
        },
    ),
    Gguf(
        LongRecipe(
            "qwen3-moe-gguf",
            "Qwen3-MoE in Q4_K_M, with other types in the second layer's experts.",
            5,
            "qwen3_moe",
            family_recipes.qwen(256, 64, 2, 1, 64, experts=4, top_k=2, tie_word_embeddings=True),
        ),
        "Q4_K_M",
        {"1.ffn_gate_exps": "iq4_xs", "1.ffn_up_exps": "q6_k", "1.ffn_down_exps": "mxfp4"},
    ),
    Gguf(
        LongRecipe(
            "granite-moe-gguf",
            "GraniteMoE in Q5_0, with all four multipliers.",
            5,
            "granitemoe",
            family_recipes.granite(64, 64, 2, 1, 32),
        ),
        "Q5_0",
    ),
    Gguf(
        LongRecipe(
            "gemma3-gguf",
            "Gemma 3 in Q8_0, whose sixth layer has full attention and a linear RoPE scaling.",
            5,
            "gemma3_text",
            family_recipes.gemma3(64, 32, 2, 1, 32, sliding_window=24, query_pre_attn_scalar=32)
            | {"num_hidden_layers": 6, "sliding_window_pattern": 6},
        ),
    ),
    Gguf(
        LongRecipe(
            "gemma4-gguf",
            "Gemma 4 in Q5_1 with per-layer inputs, and layers with shared KV and a doubled MLP.",
            5,
            "gemma4_text",
            family_recipes.gemma4(
                *(64, 32, 2, 1, 32),
                **SHARING,
                global_head_dim=16,
                hidden_size_per_layer_input=32,
                use_double_wide_mlp=True,
            ),
            per_layer_config=True,
            tokenizer="byte-fallback",
        ),
        "Q5_1",
    ),
    Gguf(
        LongRecipe(
            "gemma4-moe-gguf",
            "Gemma 4 in Q4_0 with joined gates and ups in its experts, and V taken from K.",
            5,
            "gemma4_text",
            family_recipes.gemma4(64, 64, 2, 2, 16, global_head_dim=32, **K_EQ_V, **MIXTURE),
            tokenizer="byte-fallback",
        ),
        "Q4_0",
    ),
    Gguf(
        hybrid_recipes.Dense(
            "qwen3.5-gguf",
            "Qwen3.5 in the joined layout, with the value heads' columns in Q4_K.",
            config=hybrid_recipes.dense(64, 64, (2, 8, 32)),
        ),
        "Q4_K_M",
        {"ssm_out": "q4_k"},
        converter_flags=("--no-mtp",),
    ),
    Gguf(
        hybrid_recipes.Dense(
            "qwen3.5-gguf-bf16",
            "qwen3.5-bf16 and its MTP layer unchanged, so that its adapters and drafters fit.",
            config={},
        ),
        "BF16",
        mtp="mtp",
        source="qwen3.5-bf16",
    ),
    Gguf(
        hybrid_recipes.Mixture(
            "qwen3.5-moe-gguf",
            "Qwen3.5-MoE in the separate layout, with an MTP layer.",
            config=hybrid_recipes.mixture(64, 64, (2, 8, 32), vocab_size=400),
            fused=True,
        ),
        types={"ssm_out": "q6_k", "attn_qkv": "q5_0", "(gate|up)_exps": "q5_1"},
        mtp="mtp-moe",
    ),
    Gguf(
        hybrid_recipes.Next(
            "qwen3-next-gguf",
            "Qwen3-Next in Q8_0, with in_proj_ba still joined.",
            config=hybrid_recipes.narrow_mixture((2, 4, 16), 6, 32),
        ),
        converter_flags=("--no-mtp",),
    ),
    Gguf(
        variant_recipes.GptOss(
            "gpt-oss-gguf",
            "gpt-oss with its experts in MXFP4, and the rest in Q8_0.",
            config=variant_recipes.gpt_oss(64, 64, 16),
        ),
        "MXFP4_MOE",
    ),
    Gguf(
        variant_recipes.Muse(
            "muse-glimmer-gguf",
            "Muse Glimmer in Q5_0, with the factor of its queries as a norm's weight.",
            config=variant_recipes.muse(16),
        ),
        "Q5_0",
    ),
    Gguf(
        variant_recipes.Ministral(
            "ministral3-gguf",
            "Ministral 3 in Q4_0, with YaRN and the factor of its queries.",
            config=variant_recipes.ministral(16),
        ),
        "Q4_0",
    ),
)
