"""A model shape: a config.json without weights, and the tensors that it implies."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

SHAPES = Path(__file__).resolve().parent / "shapes"

Config = dict[str, Any]


class Weight(NamedTuple):
    kind: Literal["embedding", "head", "norm", "linear", "router"]
    module: str  # The tensor's name without ".weight".
    shape: tuple[int, ...]


def shape_folder(name: str) -> Path:
    """A folder of bench/shapes by its name, or any folder with a config.json by its path."""
    for folder in (SHAPES / name, Path(name)):
        if (folder / "config.json").is_file():
            return folder
    known = ", ".join(sorted(folder.name for folder in SHAPES.iterdir()))
    raise SystemExit(f"no shape {name!r}: give one of {known}, or a folder with a config.json")


def read_shape(name: str) -> Config:
    config: Config = json.loads((shape_folder(name) / "config.json").read_bytes())
    return config


def head_dim(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def mlp_weights(prefix: str, hidden: int, inner: int) -> Iterator[Weight]:
    yield Weight("linear", f"{prefix}.gate_proj", (inner, hidden))
    yield Weight("linear", f"{prefix}.up_proj", (inner, hidden))
    yield Weight("linear", f"{prefix}.down_proj", (hidden, inner))


def weights(config: Config) -> Iterator[Weight]:
    """Those of Llama, or of Qwen3-MoE with a matrix for each expert."""
    family = config["model_type"]
    if family not in ("llama", "qwen3_moe"):
        raise SystemExit(f"only a llama or qwen3_moe shape can be written to disk, not {family}")
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * head_dim(config)
    keys = config["num_key_value_heads"] * head_dim(config)
    yield Weight("embedding", "model.embed_tokens", (config["vocab_size"], hidden))
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield Weight("norm", f"{layer}.input_layernorm", (hidden,))
        yield Weight("linear", f"{layer}.self_attn.q_proj", (queries, hidden))
        yield Weight("linear", f"{layer}.self_attn.k_proj", (keys, hidden))
        yield Weight("linear", f"{layer}.self_attn.v_proj", (keys, hidden))
        yield Weight("linear", f"{layer}.self_attn.o_proj", (hidden, queries))
        yield Weight("norm", f"{layer}.post_attention_layernorm", (hidden,))
        if family == "llama":
            yield from mlp_weights(f"{layer}.mlp", hidden, config["intermediate_size"])
            continue
        yield Weight("norm", f"{layer}.self_attn.q_norm", (head_dim(config),))
        yield Weight("norm", f"{layer}.self_attn.k_norm", (head_dim(config),))
        yield Weight("router", f"{layer}.mlp.gate", (config["num_experts"], hidden))
        for expert in range(config["num_experts"]):
            prefix = f"{layer}.mlp.experts.{expert}"
            yield from mlp_weights(prefix, hidden, config["moe_intermediate_size"])
    yield Weight("norm", "model.norm", (hidden,))
    if not config.get("tie_word_embeddings"):
        yield Weight("head", "lm_head", (config["vocab_size"], hidden))


def write_tokenizer(folder: Path, size: int) -> None:
    """A byte-level BPE of `size` tokens, which takes as long to load as a real one."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in (*visible, *range(256, 512 - len(visible)))]
    tokens = list(alphabet)
    merges: list[list[str]] = []
    while len(tokens) < size:
        left, right = divmod(len(merges), len(alphabet))
        merges.append([tokens[left], alphabet[right]])
        tokens.append(tokens[left] + alphabet[right])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = {
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
