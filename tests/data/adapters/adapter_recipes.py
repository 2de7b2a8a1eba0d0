"""The tiny adapters: what each one covers, and over which model."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Adapter:
    name: str
    description: str
    base: str  # A folder of ../models.
    config: dict  # Arguments of PEFT's LoraConfig.
    bf16: bool = False  # PEFT keeps A and B in fp32 unless told otherwise.
    greedy_tokens: int = 12  # A deep base rounds more, and has no long continuation clear of ties.


def lora(rank, alpha, targets="all-linear", **more):
    return {"r": rank, "lora_alpha": alpha, "target_modules": targets, **more}


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROJECTIONS = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]

ADAPTERS = (
    Adapter(
        "llama-bf16-all",
        "Every projection of a 16-bit model, with dropout, which only training applies.",
        "llama-bf16",
        lora(8, 16, PROJECTIONS, lora_dropout=0.1),
    ),
    Adapter(
        "llama-nf4-all",
        "QLoRA: every projection of an NF4 model.",
        "llama-nf4",
        lora(16, 32, PROJECTIONS),
    ),
    Adapter(
        "llama-nf4-patterns",
        "Some projections in bf16, with rsLoRA, ranks from 5 to 128, and patterns that overlap.",
        "llama-nf4",
        lora(
            *(12, 9, ["q_proj", "v_proj", "up_proj", "down_proj"]),
            exclude_modules=["layers.0.self_attn.v_proj", "layers.1.mlp.up_proj"],
            use_rslora=True,
            # The first key that matches wins, and "proj" is not a whole part of any name.
            rank_pattern={
                "v_proj": 128,
                r"layers\.1\.self_attn\.[qv]_proj": 5,
                "layers.0.mlp.down_proj": 40,
            },
            alpha_pattern={"up_proj": 24, r"^model\.layers\.0\.mlp\.\w+": 3.5, "proj": 64},
        ),
        bf16=True,
    ),
    Adapter(
        "llama-nf4-saved",
        "Queries and values, with a saved embedding and head.",
        "llama-nf4",
        lora(8, 4, ["q_proj", "v_proj"], modules_to_save=["embed_tokens", "lm_head"]),
    ),
    Adapter(
        "llama-bf16-embedding",
        "A saved embedding over a tied model, whose head keeps the base's matrix.",
        "llama-bf16",
        lora(8, 16, ["q_proj", "v_proj"], modules_to_save=["embed_tokens"]),
    ),
    Adapter(
        "llama-bf16-tied",
        "A saved embedding over a tied model, whose head follows it by ensure_weight_tying.",
        "llama-bf16",
        lora(8, 16, ["o_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    ),
    Adapter(
        "qwen3-moe-attention",
        "The attention of a mixture in NF4.",
        "qwen3-moe-nf4",
        lora(8, 16, ATTENTION),
    ),
    Adapter(
        "llama-gptq-all",
        "Every projection of a GPTQ model with act-order.",
        "llama-gptq",
        lora(4, 8, PROJECTIONS),
    ),
    Adapter(
        "llama-fp8-all",
        "Every projection of a model in FP8, int8 and MXFP4.",
        "llama-fp8",
        lora(4, 8, PROJECTIONS),
        bf16=True,
    ),
    Adapter(
        "qwen3.5-nvfp4-all",
        "Every linear layer of Qwen3.5 in NVFP4 and FP8.",
        "qwen3.5-nvfp4",
        lora(4, 8),
        bf16=True,
    ),
    Adapter(
        "gemma4-wrapped",
        "Every linear layer of multimodal Gemma 4: per-layer inputs and the vision tower too.",
        "gemma4-affine4",
        lora(4, 8),
        greedy_tokens=7,
    ),
    Adapter(
        "qwen3.5-all",
        "Every linear layer of multimodal Qwen3.5 in NF4, the recurrent layer's five included.",
        "qwen3.5-nf4",
        lora(4, 8),
    ),
    Adapter(
        "qwen3.5-moe-all",
        "Every linear layer of multimodal Qwen3.5-MoE: the shared expert and its gate too.",
        "qwen3.5-moe-affine4",
        lora(4, 8),
    ),
    Adapter(
        "qwen3-next-all",
        "The mixers of Qwen3-Next, the two joined projections included.",
        "qwen3-next-affine4",
        lora(4, 8, [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]),
        bf16=True,
    ),
    Adapter(
        "gpt-oss-attention",
        "The attention of gpt-oss, whose projections have biases.",
        "gpt-oss-mxfp4",
        lora(4, 8, ATTENTION),
        bf16=True,
    ),
    Adapter(
        "muse-glimmer-all",
        "Every projection of Muse Glimmer, the gate of its attention included.",
        "muse-glimmer-nf4",
        lora(4, 8, r".*language_model.*_proj"),
        bf16=True,
    ),
    Adapter(
        "ministral3-all",
        "Every projection of Ministral 3 in FP8.",
        "ministral3-fp8",
        lora(4, 8, r".*language_model.*_proj"),
        bf16=True,
    ),
)
