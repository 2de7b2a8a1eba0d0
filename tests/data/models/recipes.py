"""The tiny models: what each one covers, and who writes it."""

import dataclasses
import itertools


@dataclasses.dataclass(frozen=True)
class Bnb:
    """Arguments of transformers' BitsAndBytesConfig."""

    kind: str = "nf4"
    nested: bool = True
    storage: str = "uint8"
    skip: tuple[str, ...] | None = None
    blobs: bool = False  # Then bitsandbytes' parametrize packs each fused bank as one matrix.


@dataclasses.dataclass(frozen=True)
class Mlx:
    """The matrices take these (bits, group) pairs in turn."""

    formats: tuple[tuple[int, int], ...] = ((4, 64),)
    dtype: str = "bfloat16"
    mode: str = "affine"


@dataclasses.dataclass(frozen=True)
class Gptq:
    """What GPTQModel writes, which includes AWQ."""

    format: str  # "gptq", "gptq_v2", or AWQ's "gemm".
    bits: int
    group: int  # -1 is one group a row.
    symmetric: bool = False
    act_order: bool = False
    skip: str | None = None  # A regular expression for the modules that stay in 16 bits.


@dataclasses.dataclass(frozen=True)
class Compressed:
    """The targets of each of compressed-tensors' groups, and its weight arguments or preset."""

    groups: dict[str, dict | str]
    skip: tuple[str, ...] = ()  # Besides the routers.
    head: bool = False


@dataclasses.dataclass(frozen=True)
class Fp8:
    """transformers' FP8, for the projections that Qwen quantizes."""

    block: tuple[int, int] | None  # Without blocks, a matrix has one scale, as Mistral stores it.
    scales: str  # Their dtype.


@dataclasses.dataclass(frozen=True)
class Mxfp4:
    """gpt-oss's own layout: the experts in MXFP4, and the rest in 16 bits."""


@dataclasses.dataclass(frozen=True)
class ModelOpt:
    """The settings of the quantizers that match each pattern. A later pattern wins."""

    rules: dict[str, dict]


@dataclasses.dataclass(frozen=True)
class AutoRound:
    """Codes of 4 bits, but for the widths in `layers`."""

    format: str
    group: int
    symmetric: bool
    layers: dict[str, int] = dataclasses.field(default_factory=dict)


Quantizer = Bnb | Mlx | Gptq | Compressed | Fp8 | Mxfp4 | ModelOpt | AutoRound


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    transformers: int  # The major version that writes it, and so the spelling of its config.
    family: str
    config: dict
    # With several, each matrix is taken from the next one's checkpoint. None is not quantized.
    quantizers: tuple[Quantizer | None, ...] = (None,)
    dtype: str = "bfloat16"
    tokenizer: str = "byte-level"
    shard_size: str = "1GB"
    embedding_deviation: float | None = None
    longest_prompt: int = 170
    vision: dict | None = None  # The config of a vision tower, for a multimodal wrapper.
    fused: bool = False  # transformers 5 saves experts under the names that it has in memory.
    per_layer_config: bool = False  # Gemma 4's full layers are spelled as since transformers 5.15.
    extreme_zeros: bool = False  # Some rows have one sign, and so the least or greatest zero point.
    uneven: bool = False  # Patches of a matrix differ in size, so that a misplaced scale shows.


def shape(hidden, width, heads, kv_heads, head_dim, **more):
    return {
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "num_hidden_layers": 2,
        "vocab_size": 384,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        **more,
    }


def tied(*sizes, **more):
    return shape(*sizes, tie_word_embeddings=True, **more)


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128}
EVERY_MLX_FORMAT = tuple((b, g) for g, b in itertools.product((32, 64, 128), (8, 6, 5, 4, 3, 2)))

RECIPES = (
    # One format in all layers, and sizes that the GPU's fused kernels take.
    Recipe(
        "llama-nf4",
        "Llama 3.1 in nested NF4, with llama3 RoPE scaling.",
        4,
        "llama",
        shape(128, 256, 4, 2, 64, rope_theta=500000.0, rope_scaling=LLAMA3),
        (Bnb(),),
    ),
    Recipe(
        "llama-affine4",
        "Llama in MLX's default format, embedding and head included, with more rows than tokens.",
        4,
        "llama",
        shape(128, 256, 4, 1, 64, vocab_size=448),
        (Mlx(),),
    ),
    Recipe(
        "qwen2-nf4",
        "Qwen2 in plain NF4, with biases, YaRN and a tied head.",
        5,
        "qwen2",
        tied(128, 192, 4, 2, 32, rope_parameters={**YARN, "rope_theta": 1e5}),
        (Bnb(nested=False),),
    ),
    Recipe(
        "qwen3-affine4",
        "Qwen3 in MLX's default format, with a tied, quantized head.",
        4,
        "qwen3",
        tied(128, 192, 4, 2, 64, rope_theta=1e6),
        (Mlx(),),
    ),
    Recipe(
        "mistral-fp4",
        "Mistral in nested FP4, with a window of 24.",
        4,
        "mistral",
        shape(128, 192, 4, 2, 32, sliding_window=24),
        (Bnb("fp4"),),
        tokenizer="byte-fallback",
    ),
    Recipe(
        "llama-bf16",
        "Llama in bf16, tied and sharded.",
        5,
        "llama",
        tied(64, 128, 4, 2, 32, rope_parameters={"rope_type": "default", "rope_theta": 1e5}),
        shard_size="100KB",
    ),
    # Other dense models.
    Recipe(
        "llama-f16",
        "Llama 2 in f16, with linear RoPE scaling and a bias on every projection.",
        4,
        "llama",
        shape(
            *(64, 96, 4, 4, 16),
            max_position_embeddings=512,
            rope_scaling={"type": "linear", "factor": 4.0},
            attention_bias=True,
            mlp_bias=True,
        ),
        dtype="float16",
        tokenizer="byte-fallback",
    ),
    Recipe(
        "llama-f32-eps",
        "Llama in f32, with dynamic RoPE scaling, and small embeddings so that eps matters.",
        5,
        "llama",
        shape(
            *(48, 64, 2, 1, 24),
            rms_norm_eps=1e-3,
            rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
        ),
        dtype="float32",
        embedding_deviation=0.02,
    ),
    Recipe(
        "qwen2-bf16-window",
        "Qwen2 with 7 query heads a KV head, a window in the second layer, and 13 spare rows.",
        4,
        "qwen2",
        tied(
            *(112, 80, 7, 1, 16),
            vocab_size=397,
            use_sliding_window=True,
            sliding_window=20,
            max_window_layers=1,
        ),
    ),
    Recipe(
        "qwen3-bf16-window",
        "Qwen3 with heads of 128, biases, untruncated YaRN, and a window in the first layer.",
        5,
        "qwen3",
        tied(
            *(64, 64, 2, 1, 128),
            attention_bias=True,
            use_sliding_window=True,
            sliding_window=33,
            layer_types=["sliding_attention", "full_attention"],
            rope_parameters={**YARN, "rope_theta": 1e4, "truncate": False, "beta_fast": 8.0},
        ),
    ),
    # The corners of bitsandbytes.
    Recipe(
        "llama-nf4-k80",
        "Nested NF4 with 80 and 208 columns, so that blocks straddle rows.",
        5,
        "llama",
        shape(80, 208, 5, 1, 16, rope_parameters={**LLAMA3, "rope_theta": 1e4}),
        (Bnb(),),
    ),
    Recipe(
        "mistral-nf4-storage",
        "Mistral without a window, sharded: NF4 codes stored as bf16, and a 4-bit head.",
        5,
        "mistral",
        shape(
            *(64, 128, 4, 2, 32),
            sliding_window=None,
            rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        ),
        (Bnb(storage="bfloat16", skip=("model.norm",)),),
        tokenizer="byte-fallback",
        shard_size="60KB",
    ),
    Recipe(
        "qwen3-fp4-mixed",
        "Plain FP4 stored as f32, with a key, a gate and a query projection left in bf16.",
        5,
        "qwen3",
        tied(64, 128, 4, 2, 32),
        (
            Bnb(
                "fp4",
                nested=False,
                storage="float32",
                skip=(
                    "lm_head",
                    "model.layers.0.self_attn.k_proj",
                    "model.layers.0.mlp.gate_proj",
                    "model.layers.1.self_attn.q_proj",
                ),
            ),
        ),
    ),
    # The corners of MLX.
    Recipe(
        "llama-affine-all",
        "Every MLX width and group, with bf16 scales.",
        4,
        "llama",
        shape(128, 128, 4, 2, 32, num_hidden_layers=3),
        (Mlx(EVERY_MLX_FORMAT),),
    ),
    Recipe(
        "qwen2-affine-all-f16",
        "Every MLX width and group, with f16 scales, and YaRN past max_position_embeddings.",
        4,
        "qwen2",
        tied(
            *(128, 128, 2, 1, 64),
            num_hidden_layers=3,
            max_position_embeddings=128,
            rope_scaling={"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128},
        ),
        (Mlx(EVERY_MLX_FORMAT[4:] + EVERY_MLX_FORMAT[:4], "float16"),),
        dtype="float16",
    ),
    Recipe(
        "llama-spliced",
        "NF4, FP4, MLX with f32 scales and bf16 side by side, within q/k/v too.",
        4,
        "llama",
        shape(64, 128, 4, 2, 32),
        (Bnb(), Mlx(((4, 32), (6, 64), (3, 32)), "float32"), None, Bnb("fp4", nested=False)),
    ),
)
