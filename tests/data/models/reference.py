"""Runs transformers over dequantized weights, and gives the values of expected.json."""

import json

import torch
import transformers
from texts import REAL_PROMPTS, STORY
from writers import SPECIAL_TOKENS

PROMPT_LENGTHS = (3, 14, 61, 170)
GREEDY_TOKENS = 12
CANDIDATES = 600  # Prompts tried at once.
REAL_MARGIN = 0.75  # A real model's continuation ends before the first choice that is closer.


def build(config, weights, dtype=torch.float32):
    """Only the parameters take `dtype`: the RoPE frequencies stay in fp32."""
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.data = weights[name].to(dtype)
    return model.eval()


def score(model, ids):
    """The log-probability of each token but the first."""
    ids = torch.tensor(ids)
    logprobs = model(ids[None, :-1]).logits[0].float().log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0]


def greedy(model, prompts):
    """Tokens and margins, [prompts, GREEDY_TOKENS], after prompts of one length."""
    ids, cache, steps = torch.tensor(prompts), None, []
    for _ in range(GREEDY_TOKENS):
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        best = output.logits[:, -1].topk(2)
        ids, cache = best.indices[:, :1], output.past_key_values
        steps.append((ids[:, 0], best.values[:, 0] - best.values[:, 1]))
    return [torch.stack(column, 1).tolist() for column in zip(*steps, strict=True)]


def make_case(model, tokenizer, text, tokens, margins):
    prompt = tokenizer.encode(text).ids
    logprobs = [round(value, 5) for value in score(model, prompt + tokens).tolist()]
    return {
        "text": text,
        "prompt_ids": prompt,
        "prompt_logprobs": logprobs[: len(prompt) - 1],
        "greedy_ids": tokens,
        "greedy_logprobs": logprobs[len(prompt) - 1 :],
        "greedy_margins": [round(margin, 3) for margin in margins],
        "greedy_text": tokenizer.decode(tokens),
    }


def tiny_cases(model, tokenizer):
    """For each length, the piece of the story whose varied continuation is furthest from a tie."""
    story = tokenizer.encode(STORY).ids
    ordinary = range(len(SPECIAL_TOKENS), tokenizer.get_vocab_size())
    for length in PROMPT_LENGTHS:
        pieces = [
            tokenizer.decode(story[start : start + size])
            for start in range(len(story))
            for size in (length, length - 1, length - 2)
        ]
        texts = [text for text in dict.fromkeys(pieces) if len(tokenizer.encode(text)) == length]
        texts = [text for text in texts if "\ufffd" not in text][:CANDIDATES]
        continuations = greedy(model, [tokenizer.encode(text).ids for text in texts])
        usable = [
            (text, tokens, margins)
            for text, tokens, margins in zip(texts, *continuations, strict=True)
            if all(token in ordinary for token in tokens) and len(set(tokens)) >= 8
        ]
        best = max(usable, key=lambda case: min(case[2]))
        yield make_case(model, tokenizer, *best)


def real_cases(model, tokenizer):
    for text in REAL_PROMPTS:
        (tokens,), (margins,) = greedy(model, [tokenizer.encode(text).ids])
        count = 0
        while (
            count < GREEDY_TOKENS
            and margins[count] >= REAL_MARGIN
            and tokens[count] != model.config.eos_token_id
        ):
            count += 1
        assert count > 0, f"what follows {text!r} is a near tie"
        yield make_case(model, tokenizer, text, tokens[:count], margins[:count])


def gap(model, cases):
    """How far `model` is from the expected log-probabilities."""
    gaps = []
    for case in cases:
        expected = torch.tensor(case["prompt_logprobs"] + case["greedy_logprobs"])
        gaps.append((score(model, case["prompt_ids"] + case["greedy_ids"]) - expected).abs())
    gaps = torch.cat(gaps)
    return {"mean": round(gaps.mean().item(), 5), "worst": round(gaps.max().item(), 5)}


def planted_bugs(config, weights):
    """Names, configs and weights of models that are wrong in one way each."""
    key = "rope_parameters" if "rope_parameters" in config else "rope_scaling"
    rope = config.get(key) or {}
    if "rope_theta" in rope:
        yield "theta", {**config, key: {**rope, "rope_theta": rope["rope_theta"] / 10}}, weights
    else:
        yield "theta", {**config, "rope_theta": config["rope_theta"] / 10}, weights
    if rope.get("rope_type") in ("linear", "llama3", "yarn"):
        yield "scaling", {**config, key: {**rope, "factor": 1.0}}, weights
    if window := config.get("sliding_window"):
        yield "window", {**config, "sliding_window": window + 1}, weights
    if config["rms_norm_eps"] > 1e-4:
        yield "eps", {**config, "rms_norm_eps": 1e-5}, weights
    for name, weight in weights.items():
        if name.endswith(".bias"):
            yield name, config, {**weights, name: torch.zeros_like(weight)}
        elif "norm" in name:
            yield name, config, {**weights, name: torch.ones_like(weight)}


def check_sensitivity(config, weights, cases, bf16_gap):
    """The tolerance must catch each planted bug, and rounding must not change a greedy choice."""
    margin = min(min(case["greedy_margins"]) for case in cases)
    assert margin > 8 * bf16_gap["mean"], f"a margin of {margin} is a near tie: {bf16_gap}"
    for name, *wrong in planted_bugs(config, weights):
        found = gap(build(*wrong), cases)
        caught = found["mean"] > 2 * bf16_gap["mean"] or found["worst"] > 4 * bf16_gap["worst"]
        assert caught, f"a wrong {name} passes: {found} against {bf16_gap}"


def fingerprint(weight):
    """A sum that changes if a weight is wrong or out of place."""
    index = torch.arange(weight.numel())
    return round((weight.flatten().double() * (index % 251 - 125) / 125).sum().item(), 5)
