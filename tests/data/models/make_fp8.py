"""Writes fp8.json, the tolerances of --kv-cache-type fp8 and --activations fp8. See README.md."""

import json
import pathlib
import re
from typing import Any

import huggingface_hub
import layouts
import safetensors.torch
import torch
import transformers
import transformers_fp8

from fp8_rounding import Rounding, projections, round_rows

HERE = pathlib.Path(__file__).parent
SMOLLM2 = "smollm2-135m-instruct"
CACHE_MODELS = [
    *("llama-bf16", "qwen2-bf16-window", "qwen3-bf16-window", "qwen3-fp8", "qwen3-moe-bf16"),
    *("granite-moe-bf16", "gemma3-bf16", "gemma4-bf16", "gemma4-moe-bf16", "qwen3.5-bf16"),
    SMOLLM2,
]
ACTIVATION_MODELS = ["llama-bf16", "qwen3-fp8", "qwen3-moe-bf16", "gemma4-bf16", "qwen3.5-moe-bf16"]

Json = dict[str, Any]


def load(name: str) -> tuple[torch.nn.Module, bool]:
    """The model in fp32, and whether its checkpoint is in FP8."""
    folder = HERE / name
    if name == SMOLLM2:
        files = ["config.json", "model.safetensors"]
        hub_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
        folder = pathlib.Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=files))
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config", None)
    config = config.get("text_config", config)
    tensors = {}
    for path in folder.glob("model*.safetensors"):
        tensors |= safetensors.torch.load_file(path)
    if settings:
        tensors |= {key: w for key, w, *_ in transformers_fp8.dequantize(tensors, settings)}
    weights = layouts.assemble(tensors, config["model_type"])
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config),
        dtype=torch.float32,
        experts_implementation="eager",
    )
    for key, tensor in layouts.stored(model).items():
        tensor.data = layouts.select(weights, key, config["model_type"]).float()
    return model.eval(), bool(settings)


def to_bf16(model: torch.nn.Module) -> None:
    for tensor in layouts.stored(model).values():
        tensor.data = tensor.data.bfloat16()


def score(model: torch.nn.Module, cases: list[Json]) -> torch.Tensor:
    scores = []
    for case in cases:
        ids = torch.tensor(case["prompt_ids"] + case["greedy_ids"])
        logprobs = model(ids[None, :-1]).logits[0].float().log_softmax(-1)
        scores.append(logprobs.gather(1, ids[1:, None])[:, 0])
    return torch.cat(scores)


def gap(ours: torch.Tensor, exact: torch.Tensor) -> Json:
    gaps = (ours - exact).abs()
    return {"mean": round(gaps.mean().item(), 5), "worst": round(gaps.max().item(), 5)}


def read_cases(name: str) -> list[Json]:
    return json.loads((HERE / name / "expected.json").read_text())["cases"]


def cache_gap(name: str) -> Json:
    (model, _), cases = load(name), read_cases(name)
    recorded = torch.tensor([x for c in cases for x in c["prompt_logprobs"] + c["greedy_logprobs"]])
    assert gap(score(model, cases), recorded)["worst"] < 1e-3, f"{name} was not read rightly"
    to_bf16(model)
    with Rounding(cache=True):
        return gap(score(model, cases), recorded)


def activation_values(name: str) -> Json:
    model, stored_in_fp8 = load(name)
    cases = [max(read_cases(name), key=lambda case: len(case["prompt_ids"]))]
    weights = list(projections(model, 1) if stored_in_fp8 else projections(model))
    for weight in [] if stored_in_fp8 else weights:
        weight.data = round_rows(weight.data)
    exact = score(model, cases)
    to_bf16(model)
    values: Json = {"bf16_gap": gap(score(model, cases), exact)}
    for key, cache in (("gap", False), ("gap_with_cache", True)):
        with Rounding(cache, weights):
            values[key] = gap(score(model, cases), exact)
    return values | {"logprobs": [round(value, 5) for value in exact.tolist()]}


def main() -> None:
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    values = {
        "producer": f"transformers {transformers.__version__}",
        "cache": {name: cache_gap(name) for name in CACHE_MODELS},
        "activations": {name: activation_values(name) for name in ACTIVATION_MODELS},
    }
    # The innermost lists and objects take one line each.
    text = json.dumps(values, indent=2)
    text = re.sub(r"[\[{][^\[\]{}]+[\]}]", lambda inner: json.dumps(json.loads(inner[0])), text)
    (HERE / "fp8.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
