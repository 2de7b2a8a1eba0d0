"""Checks that the tolerance would catch a model that is wrong in one way."""

import copy
import re

import layouts
import reference
import torch

# Wrong values for keys that a config may have.
WRONG_VALUES = {
    "sliding_window": lambda window: window + 1,
    "norm_topk_prob": lambda renormalize: not renormalize,
    "num_experts_per_tok": lambda top_k: top_k - 1,
    "top_k_experts": lambda top_k: top_k - 1,
    "embedding_multiplier": lambda _: 1.0,
    "residual_multiplier": lambda _: 1.0,
    "attention_multiplier": lambda scale: scale / 2,
    "logits_scaling": lambda _: 1.0,
    "query_pre_attn_scalar": lambda scalar: scalar * 2,
    "final_logit_softcapping": lambda _: 1e4,
    "rope_theta": lambda theta: theta / 10,
    "rope_local_base_freq": lambda theta: theta / 10,
    "factor": lambda _: 1.0,
    "partial_rotary_factor": lambda _: 1.0,
    "swiglu_limit": lambda _: 1e4,
    "swiglu_alpha": lambda _: 0.5,
    "llama_4_scaling_beta": lambda _: 0.0,
    "qk_scale_factor": lambda _: 1.0,
    "output_multiplier": lambda _: 1.0,
    "layer_rope_theta": lambda thetas: [max(thetas)] * len(thetas),
}
# The ends of the names of weights that a wrong model might leave out.
DROPPED = (
    ".bias",
    "proj_bias",
    "self_attn.gate_proj.weight",
    "embed_tokens_per_layer.weight",
    "model_projection.weight",
    "dt_bias",
    "in_proj_a.weight",
    "in_proj_b.weight",
    "shared_expert_gate.weight",
)
PAGE = 64  # A wrong model loses its recurrent state every so many tokens.


def wrong_configs(config):
    """At any depth, since RoPE's keys may be nested by layer type."""
    for key, value in config.items():
        if isinstance(value, dict):
            for name, wrong in wrong_configs(value):
                yield f"{key}.{name}", {**config, key: wrong}
        elif key in ("rms_norm_eps", "post_norm_eps") and value > 1e-4:
            yield key, {**config, key: 1e-5}
        elif key in WRONG_VALUES and value is not None:
            if key == "factor" and config.get("rope_type") == "dynamic":
                continue  # It changes nothing within the context.
            yield key, {**config, key: WRONG_VALUES[key](value)}


def misread_joins(config, name, weight):
    """Qwen3-Next's joined projections hold the parts of each key head in turn."""
    heads, dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] // heads
    sizes = [dim, dim, values * dim, values * dim] if "qkvz" in name else [values, values]
    # Read as one whole part after the other.
    parts = weight.split([heads * size for size in sizes])
    yield torch.cat([part.unflatten(0, (heads, -1)) for part in parts], 1).flatten(0, 1)
    # With q and k swapped, or b and a.
    first, second, *rest = weight.unflatten(0, (heads, -1)).split(sizes, 1)
    yield torch.cat([second, first, *rest], 1).flatten(0, 1)


def wrong_weights(config, weights):
    last_layer = f".{config['num_hidden_layers'] - 1}."  # The final norm undoes its scalar.
    gated = config["model_type"].startswith(layouts.QWEN_HYBRIDS)
    for name, weight in weights.items():
        if name.endswith(DROPPED):
            yield name, torch.zeros_like(weight)
        elif "norm" in name:
            yield name, torch.full_like(weight, 1 - layouts.norm_offset(name, config["model_type"]))
        elif name.endswith("scale") or (name.endswith("layer_scalar") and last_layer not in name):
            yield name, torch.ones_like(weight)
        elif name.endswith("gate_up_proj"):
            yield name, weight.roll(weight.shape[1] // 2, dims=1)  # Gate and up swapped.
        elif name.endswith(("experts.down_proj", "A_log")):
            yield name, weight.roll(1, dims=0)
        elif name.endswith("sinks"):
            yield from ((name, wrong) for wrong in (weight - 100, weight.roll(1)))
        elif name.endswith("conv1d.weight"):
            yield name, weight.flip(-1)
        elif name.endswith("q_proj.weight") and gated:
            # Read as all the queries, and then all the gates.
            halves = weight.unflatten(0, (2, config["num_attention_heads"], -1))
            yield name, halves.transpose(0, 1).flatten(0, 2)
        elif name.endswith(("in_proj_qkvz.weight", "in_proj_ba.weight")):
            yield from ((name, wrong) for wrong in misread_joins(config, name, weight))


def rewired(model):
    """Copies of `model` with a fault that neither a config nor a weight can express."""

    def changed(pattern, change):
        wrong = copy.deepcopy(model)
        modules = [m for name, m in wrong.named_modules() if re.search(pattern, name)]
        for module in modules:
            change(module)
        return wrong if modules else None

    def skip(module):
        module.forward = lambda x: x

    def unscale(embedding):
        embedding.embed_scale.fill_(1)

    def forget(decay):
        def at_each_page(_module, _inputs, output):
            output[:, PAGE::PAGE] = 1e4

        decay.register_forward_hook(at_each_page)

    yield "value norm", changed(r"\.v_norm$", skip)
    yield "embedding norm", changed(r"\.embed_norm$", skip)
    yield "norms of queries and keys", changed(r"\.qk_norm$", skip)
    for layer in range(model.config.get_text_config().num_hidden_layers):
        yield f"state of layer {layer}", changed(rf"\.{layer}\.linear_attn\.in_proj_a$", forget)
    if model.config.model_type.startswith("gemma"):
        yield "embedding scale", changed(r"\.embed_tokens$", unscale)
        yield "per-layer embedding scale", changed(r"\.embed_tokens_per_layer$", unscale)
    if getattr(model.config, "attention_k_eq_v", False):

        def value_from_normed_key(attention):
            if getattr(attention, "v_proj", True) is None:
                attention.v_norm.forward = attention.k_norm.forward

        yield "value from the raw key", changed(r"\.self_attn$", value_from_normed_key)
    if getattr(model.config, "num_kv_shared_layers", 0):
        wrong = copy.deepcopy(model)
        seen = set()
        for layer in wrong.model.layers:  # The first layer of each type shares, and not the last.
            layer.self_attn.store_full_length_kv = layer.self_attn.layer_type not in seen
            seen.add(layer.self_attn.layer_type)
        yield "shared layer", wrong


def wrong_models(config, weights):
    for name, wrong in wrong_configs(config):
        yield name, reference.build(wrong, weights)
    for name, wrong in wrong_weights(config, weights):
        yield name, reference.build(config, {**weights, name: wrong})
    yield from ((n, wrong) for n, wrong in rewired(reference.build(config, weights)) if wrong)


def check_sensitivity(config, weights, cases, bf16_gap):
    check_caught(wrong_models(config, weights), cases, bf16_gap)


def check_caught(bugs, cases, bf16_gap):
    """The tolerance must catch each planted bug, and rounding must not change a greedy choice."""
    margin = min(min(case["greedy_margins"]) for case in cases)
    assert margin > 8 * bf16_gap["mean"], f"a margin of {margin} is a near tie: {bf16_gap}"
    missed = {}
    for name, wrong in bugs:
        found = reference.gap(wrong, cases)
        # A mixture is allowed a flipped route, so its worst position proves little.
        by_worst = not reference.routers(wrong) and found["worst"] > 4 * bf16_gap["worst"]
        if found["mean"] <= 2 * bf16_gap["mean"] and not by_worst:
            missed[name] = found
    assert not missed, f"against {bf16_gap}, these pass though wrong: {missed}"
