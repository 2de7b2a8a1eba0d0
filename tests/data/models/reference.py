"""Runs transformers over dequantized weights, and gives the values of expected.json."""

import json

import layouts
import torch
import transformers
from texts import STORY
from variant_recipes import MUSE_PROJECTOR, MUSE_VISION
from writers import SPECIAL_TOKENS

SHORTER_PROMPTS = (3, 14, 61)
GREEDY_TOKENS = 12
CANDIDATES = 600  # Prompts tried at once.
ROUTE_MARGIN = 0.1  # Between the scores of the last expert chosen and the first one left out.
REAL_MARGIN = 0.75  # A real model's continuation ends before the first choice that is closer.


def build(config, weights, dtype=torch.float32):
    """Only the parameters take `dtype`: the RoPE frequencies stay in fp32."""
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    if config.model_type == "muse_glimmer_text":  # Only the multimodal class has its head.
        whole = transformers.MuseGlimmerConfig(
            text_config=config, vision_config=MUSE_VISION, **MUSE_PROJECTOR
        )
        model = transformers.AutoModelForImageTextToText.from_config(whole, dtype=torch.float32)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, tensor in layouts.stored(model).items():
        if "vision" not in name:
            tensor.data = layouts.select(weights, name, config.model_type).to(dtype)
    return model.eval()


def routers(model):
    family = model.config.model_type
    return [
        module
        for name, module in model.named_modules()
        if layouts.ROUTER.search(layouts.locate(name + ".weight", family)[0])
        and hasattr(module, "weight")
    ]


def routes_are_clear(model, ids):
    """Whether no token is near a tie between two experts, in any layer."""
    top_k, margins = layouts.top_k(model.config.get_text_config().to_dict()), []

    def record(router, inputs):
        scores = torch.nn.functional.linear(inputs[0], router.weight, getattr(router, "bias", None))
        scores = scores.sort(descending=True).values
        margins.append((scores[..., top_k - 1] - scores[..., top_k]).min().item())

    hooks = [router.register_forward_pre_hook(record) for router in routers(model)]
    score(model, ids)
    for hook in hooks:
        hook.remove()
    assert bool(margins) == bool(top_k), "no router was found"
    return all(margin >= ROUTE_MARGIN for margin in margins)


def score(model, ids):
    """The log-probability of each token but the first."""
    ids = torch.tensor(ids)
    logprobs = model(ids[None, :-1]).logits[0].float().log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0]


def greedy(model, prompts, count=GREEDY_TOKENS):
    """Tokens and margins, [prompts, count], after prompts of one length."""
    ids, cache, steps = torch.tensor(prompts), None, []
    for _ in range(count):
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


def tiny_cases(model, tokenizer, longest, count=GREEDY_TOKENS):
    """For each length, the piece of the story whose varied continuation is furthest from a tie."""
    story = tokenizer.encode(STORY).ids
    ordinary = range(len(SPECIAL_TOKENS), tokenizer.get_vocab_size())
    for length in (*SHORTER_PROMPTS, longest):
        pieces = [
            tokenizer.decode(story[start : start + size])
            for start in range(len(story))
            for size in (length, length - 1, length - 2)
        ]
        texts = [text for text in dict.fromkeys(pieces) if len(tokenizer.encode(text)) == length]
        texts = [text for text in texts if "\ufffd" not in text][:CANDIDATES]
        continuations = greedy(model, [tokenizer.encode(text).ids for text in texts], count)
        usable = [
            (text, tokens, margins)
            for text, tokens, margins in zip(texts, *continuations, strict=True)
            if all(token in ordinary for token in tokens) and len(set(tokens)) >= 2 * count // 3
        ]
        for text, tokens, margins in sorted(usable, key=lambda case: -min(case[2])):
            if routes_are_clear(model, tokenizer.encode(text).ids + tokens):
                yield make_case(model, tokenizer, text, tokens, margins)
                break
        else:
            raise AssertionError(f"none of {len(usable)} prompts of {length} has clear routes")


def real_cases(model, tokenizer, prompts):
    for text in prompts:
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


def fingerprint(weight):
    """A sum that changes if a weight is wrong or out of place."""
    index = torch.arange(weight.numel())
    return round((weight.flatten().double() * (index % 251 - 125) / 125).sum().item(), 5)
