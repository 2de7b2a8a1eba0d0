"""Draws weights large enough that a wrong RoPE, window, bias, norm or route changes the output."""

import json

import layouts
import torch
import transformers
from variant_recipes import MUSE_PROJECTOR

# The softmax cancels most of a key's bias, while the other two reach the residual undiluted.
BIAS_DEVIATIONS = {"k_proj": 1.0, "q_proj": 0.5, "o_proj": 0.1, "down_proj": 0.1}
WRITES_RESIDUAL = (
    "o_proj.weight",
    "out_proj.weight",
    "down_proj.weight",
    "down_proj",
    ".per_layer_projection.weight",
)
WRAPPERS = {"ministral3": "mistral3"}  # Those whose names do not follow from their decoders'.
# At both ends of a packed word of zero points, and side by side within one.
POSITIVE_ROWS, NEGATIVE_ROWS = [0, 7, 10, 11, 21], [1, 15, 20]


def draw(recipe, name, shape):
    noise = torch.randn(shape)
    if name == "model.norm.weight":
        # With both signs, or a tied head would repeat its input for ever.
        return (1 + 0.25 * noise) * torch.randn(shape).sign()
    if name.endswith("layer_scalar"):
        return 0.6 + 0.05 * noise
    if "norm" in name or name.endswith("scale"):
        return 1 + 0.25 * noise
    if name.endswith("A_log"):
        return torch.linspace(-2, 2, len(noise))[noise.argsort()]
    if name.endswith("dt_bias"):
        return noise / 2 - 4  # With A_log, the heads remember from 5 to 300 tokens or so.
    if name.endswith("sinks"):  # Each takes from a few percent of a window's weight to most of it.
        return torch.linspace(1, 5, len(noise))[noise.argsort()]
    if name.endswith((".bias", "proj_bias")):
        return BIAS_DEVIATIONS.get(name.split(".")[-2], 0.3) * noise
    if "embed_tokens" in name and recipe.embedding_deviation:
        return recipe.embedding_deviation * noise
    if recipe.extreme_zeros and name.endswith(("up_proj.weight", "up_proj")):
        noise[..., POSITIVE_ROWS, :] = noise[..., POSITIVE_ROWS, :].abs()
        noise[..., NEGATIVE_ROWS, :] = -noise[..., NEGATIVE_ROWS, :].abs()
    if recipe.uneven and "proj" in name and len(shape) > 1:
        patches = 2 ** (torch.rand(*shape[:-2], 8, 8) - 0.6)
        noise *= patches[..., torch.arange(shape[-2])[:, None] // 64, torch.arange(shape[-1]) // 64]
    # Attention varies little from token to token, so it must not drown the rest.
    gain = 0.4 if "o_proj" in name else 1 if "layers" in name else 2
    return gain * shape[-1] ** -0.5 * noise


def separate_routes(weights, top_k):
    """Keeps routes away from ties, which random routers meet at one token in fifty.

    The first elements of each embedding mark top_k experts. The layers barely write there, and
    each router reads the marks in an order of its own, beside some of everything else.
    """
    embedding = weights["model.embed_tokens.weight"]
    routers = [weight for name, weight in weights.items() if layouts.ROUTER.search(name)]
    experts = len(routers[0])
    marked = torch.rand(len(embedding), experts).argsort() < top_k
    embedding[:, :experts] = 4 * embedding.std() * marked
    weights["model.norm.weight"][:experts] *= 0.1  # Or a tied head would favour equal marks.
    for router in routers:
        router *= 0.3
        router[:, :experts] = 2 * torch.eye(experts)[torch.randperm(experts)]
    for name, weight in weights.items():
        if name.endswith(WRITES_RESIDUAL):
            weight[..., :experts, :] *= 0.1
        elif name.endswith("down_proj_bias"):
            weight[:, :experts] *= 0.1
        elif name.endswith(("post_attention_layernorm.weight", "router.scale")):
            weight[:experts] = 1


def offset_conventions(weights, config):
    """Undoes each family's own scales, so that activations are as large as in the others."""
    for name, weight in weights.items():
        if config.model_type == "granitemoe" and name == "model.norm.weight":
            weight *= config.logits_scaling
        elif config.model_type.startswith(layouts.QWEN_HYBRIDS):
            if name.endswith(("o_proj.weight", "shared_expert.down_proj.weight")):
                weight *= 2  # Their gates are a half on average.
            elif name.endswith("out_proj.weight"):
                weight *= 0.6  # The recurrent layers must not drown attention,
            elif name.endswith("q_norm.weight"):
                weight *= 1.5  # which has a larger output where it is sharper.
        elif config.model_type == "gpt_oss":
            gain = 0.7 * config.swiglu_limit  # One up in six is then clamped.
            if "gate_up_proj" in name:
                weight *= gain
            elif name.endswith("experts.down_proj"):
                weight *= 1.1 / gain**2
            elif name.endswith("o_proj.weight"):
                weight *= 1.3  # The sinks take much of attention.
        elif config.model_type == "muse_glimmer_text" and name == "model.norm.weight":
            weight /= config.output_multiplier
        elif config.model_type.startswith("gemma4"):
            if name.endswith(("q_norm.weight", "router.scale")):
                weight *= len(weight) ** (0.5 if "router" in name else -0.5)
            elif name.endswith(("k_proj.weight", "v_proj.weight")):
                weight[:, : weight.shape[1] // 16] *= 6  # Values of unlike sizes, for their norm.
        weight -= layouts.norm_offset(name, config.model_type)


def create(recipe):
    text = {"bos_token_id": 1, "eos_token_id": 2, **json.loads(json.dumps(recipe.config))}
    if recipe.vision is None:
        config = transformers.AutoConfig.for_model(recipe.family, **text)
        return transformers.AutoModelForCausalLM.from_config(config)
    config = transformers.AutoConfig.for_model(
        WRAPPERS.get(recipe.family, recipe.family.removesuffix("_text")),
        text_config=text | ({"model_type": recipe.family} if recipe.family in WRAPPERS else {}),
        vision_config=dict(recipe.vision),
        **(MUSE_PROJECTOR if recipe.family == "muse_glimmer_text" else {}),
        vocab_size=text["vocab_size"],  # Where mlx-lm looks for it.
        tie_word_embeddings=text["tie_word_embeddings"],
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def write_random_model(recipe, folder, attempt):
    torch.manual_seed(0)  # For a vision tower, which keeps the weights that it is created with.
    model = create(recipe)
    torch.manual_seed(sum(recipe.name.encode()) + attempt)
    tensors = layouts.stored(model)
    shapes = {name: w.shape for name, w in layouts.assemble(tensors, recipe.family).items()}
    weights = {name: draw(recipe, name, shape) for name, shape in shapes.items()}
    if top_k := layouts.top_k(recipe.config):
        separate_routes(weights, top_k)
    offset_conventions(weights, model.config.get_text_config())
    for name, tensor in tensors.items():
        if layouts.locate(name, recipe.family)[0] in weights:
            tensor.data = layouts.select(weights, name, recipe.family).clone()
    layout = {"save_original_format": False} if recipe.fused else {}
    model.to(getattr(torch, recipe.dtype))
    model.save_pretrained(folder, max_shard_size=recipe.shard_size, **layout)
    if "global_head_dim" in recipe.config and not recipe.per_layer_config:
        spell_global_heads(recipe, folder / "config.json")


def spell_global_heads(recipe, path):
    """As transformers did before 5.15, which is how Gemma 4 was published and mlx-lm reads it."""
    config = json.loads(path.read_text())
    text = config.get("text_config", config)
    del text["per_layer_config"]
    text |= {key: value for key, value in recipe.config.items() if "global" in key}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
