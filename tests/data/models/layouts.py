"""One name and one layout for each weight, whichever producer stored it: those that nibble uses.

A bank is one tensor: `experts.gate_up_proj` is [experts, 2 * width, hidden] with the gates first,
and `experts.down_proj` is [experts, hidden, width]. Their biases, under the same names and "_bias",
have a row for each expert.
"""

import collections
import re

import torch

RENAMES = (
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?language_model\.(model\.)?", "model."),
    (r"\.input_linear\.weight$", ".experts.gate_up_proj"),
    (r"\.output_linear\.weight$", ".experts.down_proj"),
    (r"moe\.router\.weight$", "moe.router.layer.weight"),
    (r"\.(switch_mlp|experts\.switch_glu)\.", ".experts.all."),
    (r"\.experts\.(\w+_proj)\.(weight|bias)$", r".experts.all.\1.\2"),
)
DECODER = re.compile(r"lm_head\.|model\.(embed_tokens|layers\.|norm\.|per_layer_)")
ROUTER = re.compile(r"\.(gate|router|router\.layer|router\.proj)\.weight$")
PIECE = re.compile(r"(.*\.experts)\.(\d+|all)\.(\w+)\.(weight|bias)")
BANK = re.compile(r".*\.experts\.(gate_up|down)_proj(_bias)?")
QWEN_HYBRIDS = ("qwen3_5", "qwen3_next")  # The starts of their model types.
PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def locate(name, family):
    """The weight that a stored tensor is, and the expert and part if it is a piece of a bank."""
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    if family == "mixtral":
        name = name.replace(".mlp.", ".block_sparse_moe.")
    if not (piece := PIECE.fullmatch(name)):
        return name, None, None
    part = PARTS.get(piece[3], piece[3])
    bank = piece[1] + (".down_proj" if part == "down_proj" else ".gate_up_proj")
    bank += "_bias" * (piece[4] == "bias")
    return bank, slice(None) if piece[2] == "all" else int(piece[2]), part


def to_gpt_oss(name, bank):
    """transformers holds its experts by column, and alternates their gates and ups."""
    if "gate_up" in name:
        bank = bank.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return bank.transpose(1, -1).contiguous()


def from_gpt_oss(name, bank):
    bank = bank.transpose(1, -1)
    return torch.cat([bank[:, 0::2], bank[:, 1::2]], 1) if "gate_up" in name else bank.contiguous()


def is_gpt_oss_bank(name, family):
    return family == "gpt_oss" and BANK.fullmatch(name)


def select(weights, name, family):
    """The piece of `weights` that a producer calls `name`."""
    whole, expert, part = locate(name, family)
    if part is None:
        return to_gpt_oss(name, weights[whole]) if is_gpt_oss_bank(name, family) else weights[whole]
    piece = weights[whole][expert]
    rows = -1 if whole.endswith("_bias") else -2
    return piece if part == "down_proj" else piece.chunk(2, dim=rows)[part == "up_proj"]


def assemble(tensors, family):
    """The text decoder's weights, out of dense tensors under a producer's names."""
    weights, banks = {}, collections.defaultdict(lambda: collections.defaultdict(dict))
    for name, tensor in tensors.items():
        whole, expert, part = locate(name, family)
        if part is None:
            weights[whole] = from_gpt_oss(name, tensor) if is_gpt_oss_bank(name, family) else tensor
        elif isinstance(expert, int):
            banks[whole][part][expert] = tensor
        else:
            banks[whole][part] = dict(enumerate(tensor))
    for whole, parts in banks.items():
        stacks = [torch.stack([p[e] for e in range(len(p))]) for _, p in sorted(parts.items())]
        weights[whole] = torch.cat(stacks, dim=1)
    return {name: weight for name, weight in weights.items() if DECODER.match(name)}


def stored(model):
    """The parameters of a transformers model, and the buffers that a checkpoint holds."""
    scalars = {n: b for n, b in model.named_buffers() if n.endswith(".layer_scalar")}
    return dict(model.named_parameters()) | scalars


def separated(weights, model):
    """`weights` with Qwen3-Next's joined projections cut into Qwen3.5's four, by `model` itself."""
    weights = dict(weights)
    for name, module in model.named_modules():
        if hasattr(module, "in_proj_qkvz"):
            joined = (weights.pop(f"{name}.in_proj_{x}.weight").T[None] for x in ("qkvz", "ba"))
            pieces = module.fix_query_key_value_ordering(*joined)
            *qkv, z, b, a = (piece[0].flatten(1).T for piece in pieces)
            parts = {"qkvz.qkv": torch.cat(qkv), "qkvz.z": z, "ba.b": b, "ba.a": a}
            for part, weight in parts.items():
                weights[f"{name}.in_proj_{part}.weight"] = weight
    return weights


def norm_offset(name, family):
    """What the family adds to a stored norm weight before it multiplies by it."""
    if family.startswith(QWEN_HYBRIDS):
        return int("norm" in name and "linear_attn" not in name)
    if family == "muse_glimmer_text":
        return int("layernorm" in name)
    return int("norm" in name and family == "gemma3_text")


def top_k(config):
    """How many experts a token takes; 0 in a dense model."""
    return config.get("num_experts_per_tok") or config.get("top_k_experts") or 0
