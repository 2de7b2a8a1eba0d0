"""The drafters: for each, its target in ../models, what it covers, and how to make it."""

from functools import partial

import storage
from references import Assistant, DFlash, Mtp, MuseAssistant, SpecForgeEagle3, SpeculatorsEagle3

LAYER = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
WINDOWED = LAYER | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 12,
}
DFLASH = WINDOWED | {"use_sliding_window": True}
BLOCK = {"block_size": 4, "mask_token_id": 383}
ASSISTANT = {
    "model_type": "gemma4_text",
    "vocab_size": 384,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "per_layer_config": {"1": {"head_dim": 16}},
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "max_position_embeddings": 2048,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1000.0,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
    },
}

RECIPES = {
    "mtp": ("qwen3.5-bf16", "A dense layer beside its model.", Mtp),
    "mtp-moe": ("qwen3.5-moe-bf16", "A mixture beside its model, with a tied head.", Mtp),
    "mtp-mlx4": ("qwen3.5-bf16", "A separate layer in 4 bits.", partial(Mtp, mlx_bits=4)),
    "mtp-moe-mlx8": ("qwen3.5-moe-bf16", "A separate mixture in 8 bits.", partial(Mtp, mlx_bits=8)),
    "mtp-moe-fp8": ("qwen3.5-moe-bf16", "A mixture in FP8.", partial(Mtp, pack=storage.fp8)),
    "mtp-nvfp4": ("qwen3.5-bf16", "A dense layer in NVFP4.", partial(Mtp, pack=storage.nvfp4)),
    "eagle3-specforge": (
        "gemma4-bf16",
        "Taps in eagle_config, a norm for each, a reduced head and no embedding.",
        partial(
            SpecForgeEagle3,
            taps=[1, 3, 4],
            config=LAYER
            | {
                "draft_vocab_size": 128,
                "fc_norm": True,
                "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 3]},
            },
        ),
    ),
    "eagle3-narrow": (
        "llama-bf16",
        "Narrower than its target, and too narrow for 4 bits. It taps the first and last states.",
        partial(
            SpecForgeEagle3,
            taps=[0, 1, 2],
            config=LAYER
            | {
                "hidden_size": 32,
                "target_hidden_size": 64,
                "draft_vocab_size": 128,
                "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
            },
        ),
    ),
    "eagle3-speculators": (
        "qwen3.5-bf16",
        "The three further norms, a whole head, and an embedding that is not the target's.",
        partial(
            SpeculatorsEagle3,
            config={
                "transformer_layer_config": LAYER | {"model_type": "llama"},
                "eagle_aux_hidden_state_layer_ids": [2, 0, 1],
                "draft_vocab_size": 384,
                "norm_before_residual": True,
                "norm_before_fc": True,
                "norm_output": True,
            },
        ),
    ),
    "eagle3-qwen3": (
        "qwen3-bf16-window",
        "A Qwen3 layer, and a copy of the target's embedding.",
        partial(
            SpeculatorsEagle3,
            config={
                "transformer_layer_config": LAYER | {"model_type": "qwen3"},
                "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
                "draft_vocab_size": 128,
            },
            copies_embedding=True,
        ),
    ),
    "dflash": (
        "qwen3.5-bf16",
        "A causal sliding layer and a two-way full one, with biases.",
        partial(
            DFlash,
            config=DFLASH
            | {
                "attention_bias": True,
                "num_target_layers": 3,
                "dflash_config": BLOCK | {"target_layer_ids": [0, 1]},
            },
        ),
    ),
    "dflash-speculators": (
        "llama-bf16",
        "A two-way window, a reduced head, and tokens that each predict the next.",
        partial(
            DFlash,
            config=DFLASH
            | {
                "is_causal": False,
                "num_target_layers": 2,
                "dflash_config": BLOCK | {"target_layer_ids": [0, 1]},
            },
            as_speculators=BLOCK
            | {
                "speculators_model_type": "dflash",
                "transformer_layer_config": WINDOWED | {"model_type": "llama"},
                "aux_hidden_state_layer_ids": [1, 2],
                "draft_vocab_size": 128,
                "sliding_window_non_causal": True,
                "sample_from_anchor": True,
            },
        ),
    ),
    "dflash2": (
        "gemma4-bf16",
        "Convolutions, the selector, and scales for the embedding and the logits.",
        partial(
            DFlash,
            second=True,
            config=DFLASH
            | {
                "is_causal": False,
                "num_target_layers": 5,
                "dflash_config": BLOCK
                | {
                    "target_layer_ids": [1, 3],
                    "conv_kernel_size": 2,
                    "conv_group_size": 16,
                    "selector_rank": 64,
                    "selector_top_k": 4,
                    "input_embedding_scale": 4.0,
                    "output_multiplier": 1.5,
                    "final_logit_softcapping": 12.0,
                },
            },
        ),
    ),
    "dflash-muse": (
        "muse-glimmer-bf16",
        "Muse Glimmer's own, with a two-way window.",
        partial(
            MuseAssistant,
            config={key: value for key, value in WINDOWED.items() if key != "vocab_size"}
            | BLOCK
            | {"target_layer_ids": [0, 1]},
        ),
    ),
    "assistant": (
        "gemma4-bf16",
        "Narrower than its target.",
        partial(
            Assistant,
            config={"backbone_hidden_size": 64, "text_config": ASSISTANT | {"hidden_size": 32}},
        ),
    ),
    "assistant-ordered": (
        "gemma4-bf16",
        "Ordered embeddings.",
        partial(
            Assistant,
            config={
                "backbone_hidden_size": 64,
                "text_config": ASSISTANT | {"hidden_size": 64},
                "use_ordered_embeddings": True,
                "num_centroids": 8,
                "centroid_intermediate_top_k": 3,
            },
        ),
    ),
}
