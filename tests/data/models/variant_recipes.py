"""The tiny models of gpt-oss, Muse Glimmer and Ministral 3."""

import functools

from family_recipes import VISION, LongRecipe
from recipes import YARN, Bnb, Fp8, Mlx, Mxfp4, shape

GptOss = functools.partial(LongRecipe, transformers=5, family="gpt_oss")
MUSE_VISION = {**VISION, "pos_emb_height": 2, "pos_emb_width": 2}
MUSE_PROJECTOR = {"out_hidden_size": 64, "projector_hidden_size": 16}
Muse = functools.partial(LongRecipe, transformers=5, family="muse_glimmer_text", vision=MUSE_VISION)
Ministral = functools.partial(LongRecipe, transformers=5, family="ministral3")


def gpt_oss(hidden: int, width: int, head_dim: int, **more: object) -> dict[str, object]:
    rope = {**YARN, "rope_theta": 1e4, "truncate": False}
    mixture = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return shape(
        hidden, width, 4, 2, head_dim, sliding_window=24, rope_parameters=rope, **mixture, **more
    )


def muse(head_dim: int, **more: object) -> dict[str, object]:
    rope = {"rope_type": "default", "rope_theta": 1e3}
    scales = {"qk_scale_factor": 1.6, "output_multiplier": 0.4, "final_logit_softcapping": 12.0}
    return shape(64, 64, 4, 2, head_dim, sliding_window=24, rope_parameters=rope, **scales, **more)


def ministral(head_dim: int) -> dict[str, object]:
    """The queries' factor grows four times within the longest prompt."""
    factors = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
    rope = {**YARN, "rope_theta": 1e4, "original_max_position_embeddings": 64, **factors}
    return shape(64, 128, 4, 2, head_dim, rope_parameters=rope, max_position_embeddings=1024)


VARIANT_RECIPES = (
    GptOss(
        "gpt-oss-bf16",
        "gpt-oss with its experts by column, and other constants in its activation.",
        config=gpt_oss(64, 48, 16, swiglu_limit=2.0, swiglu_alpha=1.3),
    ),
    GptOss(
        "gpt-oss-mxfp4",
        "gpt-oss as published, with a width that is no multiple of 128.",
        config=gpt_oss(64, 192, 64),
        quantizers=(Mxfp4(),),
    ),
    GptOss(
        "gpt-oss-mlx",
        "gpt-oss as MLX converts it: the experts stacked in MXFP4, and the rest in affine 4 bits.",
        config=gpt_oss(64, 64, 32),
        quantizers=(Mxfp4(), Mlx()),
    ),
    Muse("muse-glimmer-bf16", "Multimodal Muse Glimmer as published.", config=muse(16)),
    Muse(
        "muse-glimmer-nf4",
        "Multimodal Muse Glimmer in nested NF4, with an eps of its own after the blocks.",
        config=muse(32, post_norm_eps=0.05),
        quantizers=(Bnb(),),
    ),
    Ministral(
        "ministral3-fp8",
        "Multimodal Ministral 3 as published: FP8 with one scale for a matrix, in bf16.",
        config=ministral(32),
        quantizers=(Fp8(None, "bfloat16"),),
        vision={**VISION, "model_type": "pixtral", "head_dim": 16, "image_size": 64},
    ),
)
