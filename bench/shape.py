"""A model shape: a config.json without weights, and the tensors that it implies."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

SHAPES = Path(__file__).resolve().parent / "shapes"
FAMILIES = ("llama", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text")  # Those that `weights` knows.

Config = dict[str, Any]


class Weight(NamedTuple):
    kind: Literal["embedding", "head", "norm", "linear", "router", "convolution", "decay"]
    module: str  # The tensor's name without ".weight".
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.module if self.kind == "decay" else f"{self.module}.weight"

    @property
    def mlx_packs(self) -> bool:
        """In the format of the whole model, which routers do not take."""
        return self.kind in ("embedding", "head", "linear")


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


def is_hybrid(config: Config) -> bool:
    """Whether some layers are recurrent."""
    return bool(config["model_type"].startswith("qwen3_5"))


def recurrent_layers(config: Config) -> list[int]:
    period = config.get("full_attention_interval", 4) if is_hybrid(config) else 1
    return [index for index in range(config["num_hidden_layers"]) if (index + 1) % period]


def read_cut(name: str) -> Config:
    """A shape's first layers: two, or enough for one of each kind."""
    config = read_shape(name)
    if "layer_types" in config:
        kinds = ["sliding_attention", "sliding_attention", "full_attention"]
        return config | {"num_hidden_layers": len(kinds), "layer_types": kinds}
    return config | {"num_hidden_layers": config.get("full_attention_interval", 2)}


def mlp_weights(prefix: str, hidden: int, inner: int) -> Iterator[Weight]:
    yield Weight("linear", f"{prefix}.gate_proj", (inner, hidden))
    yield Weight("linear", f"{prefix}.up_proj", (inner, hidden))
    yield Weight("linear", f"{prefix}.down_proj", (hidden, inner))


def attention_weights(config: Config, prefix: str) -> Iterator[Weight]:
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * head_dim(config)
    keys = config["num_key_value_heads"] * head_dim(config)
    gates = queries if is_hybrid(config) else 0
    yield Weight("linear", f"{prefix}.q_proj", (queries + gates, hidden))
    yield Weight("linear", f"{prefix}.k_proj", (keys, hidden))
    yield Weight("linear", f"{prefix}.v_proj", (keys, hidden))
    yield Weight("linear", f"{prefix}.o_proj", (hidden, queries))
    if config["model_type"] != "llama":
        yield Weight("norm", f"{prefix}.q_norm", (head_dim(config),))
        yield Weight("norm", f"{prefix}.k_norm", (head_dim(config),))


def recurrence_weights(config: Config, prefix: str) -> Iterator[Weight]:
    hidden, dim = config["hidden_size"], config["linear_value_head_dim"]
    heads = config["linear_num_value_heads"]
    channels = (2 * config["linear_num_key_heads"] + heads) * dim
    for part, rows in (("qkv", channels), ("z", heads * dim), ("a", heads), ("b", heads)):
        yield Weight("linear", f"{prefix}.in_proj_{part}", (rows, hidden))
    yield Weight("convolution", f"{prefix}.conv1d", (channels, 1, config["linear_conv_kernel_dim"]))
    yield Weight("decay", f"{prefix}.A_log", (heads,))
    yield Weight("decay", f"{prefix}.dt_bias", (heads,))
    yield Weight("norm", f"{prefix}.norm", (dim,))
    yield Weight("linear", f"{prefix}.out_proj", (hidden, heads * dim))


def mixture_weights(config: Config, prefix: str) -> Iterator[Weight]:
    hidden = config["hidden_size"]
    yield Weight("router", f"{prefix}.gate", (config["num_experts"], hidden))
    for expert in range(config["num_experts"]):
        yield from mlp_weights(
            f"{prefix}.experts.{expert}", hidden, config["moe_intermediate_size"]
        )
    if shared := config.get("shared_expert_intermediate_size"):
        yield Weight("router", f"{prefix}.shared_expert_gate", (1, hidden))
        yield from mlp_weights(f"{prefix}.shared_expert", hidden, shared)


def weights(config: Config) -> Iterator[Weight]:
    """A mixture has a matrix for each expert."""
    if (family := config["model_type"]) not in FAMILIES:
        raise SystemExit(f"only a shape of {', '.join(FAMILIES)} can be written, not {family}")
    hidden, recurrent = config["hidden_size"], recurrent_layers(config)
    yield Weight("embedding", "model.embed_tokens", (config["vocab_size"], hidden))
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield Weight("norm", f"{layer}.input_layernorm", (hidden,))
        if index in recurrent:
            yield from recurrence_weights(config, f"{layer}.linear_attn")
        else:
            yield from attention_weights(config, f"{layer}.self_attn")
        yield Weight("norm", f"{layer}.post_attention_layernorm", (hidden,))
        if "num_experts" in config:
            yield from mixture_weights(config, f"{layer}.mlp")
        else:
            yield from mlp_weights(f"{layer}.mlp", hidden, config["intermediate_size"])
    yield Weight("norm", "model.norm", (hidden,))
    if not config.get("tie_word_embeddings"):
        yield Weight("head", "lm_head", (config["vocab_size"], hidden))


def byte_level_tokens(size: int) -> tuple[list[str], list[list[str]]]:
    """The tokens and merges of a byte-level BPE that takes as long to load as a real one."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in (*visible, *range(256, 512 - len(visible)))]
    tokens = list(alphabet)
    merges: list[list[str]] = []
    while len(tokens) < size:
        left, right = divmod(len(merges), len(alphabet))
        merges.append([tokens[left], alphabet[right]])
        tokens.append(tokens[left] + alphabet[right])
    return tokens, merges


def write_tokenizer(folder: Path, size: int) -> None:
    tokens, merges = byte_level_tokens(size)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = {
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
