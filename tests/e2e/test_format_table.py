"""The table of families by formats in docs/models.md, against the test checkpoints."""

import json
import re

from recorded import ADAPTERS, MODELS, TINY_MODELS, read_config, read_expected
from server_process import ROOT

PAGE = ROOT / "docs/models.md"
FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3 mixture",
    "qwen3_5_text": "Qwen3.5, dense",
    "qwen3_5_moe_text": "Qwen3.5, mixture",
    "qwen3_next": "Qwen3-Next",
    "mixtral": "Mixtral",
    "granitemoe": "Granite mixture",
    "gemma3_text": "Gemma 3",
    "gpt_oss": "gpt-oss",
    "ministral3": "Ministral 3",
    "muse_glimmer_text": "Muse Glimmer",
}
COLUMNS = {
    "FP8": "(mx)?fp8",
    "int8": "int8",
    "NVFP4": "nvfp4",
    "MXFP4": "mxfp4",
    "bitsandbytes": "nf4|fp4",
    "MLX affine": "affine",
    "AWQ": "awq",
    "GPTQ": "gptq",
    "W4A16": "w4a16",
    "W8A16": "w8a16",
}


def row_of(name):
    family = read_config(name)["model_type"]
    if family.startswith("gemma4"):
        return "Gemma 4, mixture" if read_expected(name).get("mixture") else "Gemma 4, dense"
    return FAMILIES[family]


def columns_of(name):
    config = json.loads((MODELS / name / "config.json").read_bytes())
    if config.get("quantization_config", {}).get("quant_method") == "auto-round":
        return ["AutoRound"]
    formats = read_expected(name)["formats"]
    found = [c for c, pattern in COLUMNS.items() if any(re.match(pattern, f) for f in formats)]
    return found or ["16-bit"]


def test_a_cell_claims_a_checkpoint_only_if_there_is_one():
    section = PAGE.read_text().partition("### Families by formats")[2]
    head, _, *rows = (line[2:-2].split(" | ") for line in re.findall(r"^\|.*", section, re.M))
    claimed = {
        (row[0], column)
        for row in rows
        for column, cell in zip(head[1:], row[1:], strict=True)
        if "P" in cell and column != "GGUF"
    }
    made = {(row_of(name), column) for name in TINY_MODELS for column in columns_of(name)}
    for path in ADAPTERS.glob("*/expected.json"):
        made.add((row_of(json.loads(path.read_bytes())["base"]), "With an adapter"))
    assert claimed == made
