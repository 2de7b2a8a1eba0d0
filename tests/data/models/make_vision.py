"""Makes the models in ../vision and their expected values. See ../vision/README.md."""

import copy
import itertools
import json
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

import family_recipes
import gguf_tools
import hybrid_recipes
import tokenizers
import torch
import transformers
from texts import STORY

HERE = pathlib.Path(__file__).parent
IMAGES, OUTPUT = HERE.parent / "images", HERE.parent / "vision"
GREEDY_TOKENS, MARGIN = 6, 0.3
Json = dict[str, object]

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}<|turn|>{{ message.role }}:
{%- if message.content is string %}{{ message.content }}
{%- else %}
{%- for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}
{%- endif %}
{%- for call in message.tool_calls or [] %}{{ call.function.name }}(){% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:{% endif %}"""
QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "vision_end_token": "<|vision_end|>",
    "video_token": "<|video_pad|>",
}
GEMMA_TOKENS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
GEMMA_TOKENS |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}

QWEN_ROPE = hybrid_recipes.ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
GEMMA_TOWER = {"num_hidden_layers": 2, "patch_size": 4, "position_embedding_size": 210}
GEMMA_TOWER |= {"hidden_size": 16, "intermediate_size": 32, "head_dim": 8}
GEMMA_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2}
MODELS = {
    "qwen3.5": (
        hybrid_recipes.dense(64, 64, (2, 4, 16), rope_parameters=QWEN_ROPE),
        {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
        | {"out_hidden_size": 64, "num_position_embeddings": 49},
    ),
    "gemma4": (
        family_recipes.gemma4(
            *(64, 32, 2, 1, 16),
            global_head_dim=32,
            hidden_size_per_layer_input=16,
            vocab_size_per_layer_input=400,
        ),
        GEMMA_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4-two-way": (
        family_recipes.gemma4(
            64, 32, 2, 1, 16, global_head_dim=32, use_bidirectional_attention="vision"
        ),
        GEMMA_TOWER | {"standardize": True},
    ),
}


def make_tokenizer(is_qwen: bool) -> transformers.PreTrainedTokenizerFast:
    source = HERE / ("qwen3.5-bf16" if is_qwen else "gemma4-bf16") / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(source))
    if not is_qwen:  # A GGUF file can describe only this form.
        tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        decoders = tokenizers.decoders
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    named = QWEN_TOKENS if is_qwen else GEMMA_TOKENS
    tokenizer.add_special_tokens(["<|turn|>", *named.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<unk>",
        extra_special_tokens=named,
    )


def make_processor(is_qwen: bool) -> transformers.ProcessorMixin:
    tokenizer = make_tokenizer(is_qwen)
    if is_qwen:
        images = transformers.Qwen2VLImageProcessorPil(
            patch_size=4,
            size={"shortest_edge": 12 * 64, "longest_edge": 70 * 64},
            image_mean=[0.4, 0.5, 0.6],
            image_std=[0.5, 0.4, 0.3],
        )
        template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
        return transformers.Qwen3VLProcessor(
            images, tokenizer, transformers.Qwen3VLVideoProcessor(), chat_template=template
        )
    return transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        chat_template=TEMPLATE.replace("IMAGE", "<|image|>"),
    )


def draw(name: str, shape: torch.Size, is_qwen: bool) -> torch.Tensor:
    """As random_model.draw, with a tower each of whose parts shows in the output."""
    noise = torch.randn(shape)
    in_tower = "language_model" not in name
    if name.endswith(("_min", "_max")):
        return (1.6 + 0.2 * noise) * (-1 if name.endswith("_min") else 1)
    if name.endswith("dt_bias"):
        return noise / 2 - 4
    if name.endswith(("bias", "A_log")) or "pos_embed" in name or "position_embedding" in name:
        return noise * (3 if name.endswith("std_bias") else 0.4)
    if len(shape) > 1:
        # Attention must not drown in the rest, and Qwen's gate halves it.
        is_gated = is_qwen and name.endswith("self_attn.o_proj.weight")
        gain = 3 if is_gated else 2 if "embed_tokens" in name else 1
        return gain * noise * noise[0].numel() ** -0.5
    weight = 1 + 0.25 * noise
    if name.endswith("language_model.norm.weight"):
        weight *= torch.randn(shape).sign()
    if name.endswith("q_norm.weight"):
        weight *= 2 if is_qwen else 1.5 * len(weight) ** -0.5  # Gemma 4 does not scale its scores.
    return weight - int(is_qwen and not in_tower and "linear_attn" not in name)


def make_model(
    name: str, processor: transformers.ProcessorMixin, seed: int
) -> transformers.PreTrainedModel:
    text, vision = json.loads(json.dumps(MODELS[name]))
    is_qwen = name == "qwen3.5"
    ids = {
        f"{key}_id": processor.tokenizer.convert_tokens_to_ids(spelling)
        for key, spelling in (QWEN_TOKENS if is_qwen else GEMMA_TOKENS).items()
    }
    config = transformers.AutoConfig.for_model(
        "qwen3_5" if is_qwen else "gemma4",
        text_config=text | {"vocab_size": 400, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=vision,
        tie_word_embeddings=True,
        **ids,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    torch.manual_seed(seed)
    for key, tensor in model.state_dict().items():
        if key != "lm_head.weight":
            tensor.copy_(draw(key, tensor.shape, is_qwen))
    return model.to(torch.bfloat16)


def user(*parts: str, role: str = "user") -> Json:
    """A part is an image if ../images has a file of that name."""
    content = [
        {"type": "image", "path": part}
        if (IMAGES / part).is_file()
        else {"type": "text", "text": part}
        for part in parts
    ]
    return {"role": role, "content": content}


def conversations(question: str, first: list[Json]) -> dict[str, list[Json]]:
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}
    return {
        "one": [user("wide.png", question)],
        "other": [user("wide.webp", question)],
        "next_turn": [
            *first,
            {"role": "assistant", "content": "A pier."},
            user("And", "tall.jpg", question),
        ],
        "several": [user(STORY[:70], "rgb.png", "rgb.png", "tall.jpg", question)],
        "tool": [
            user("Look."),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            user("Here:", "tall.jpg", question, role="tool") | {"tool_call_id": "a"},
        ],
    }


def encode(processor: transformers.ProcessorMixin, messages: list[Json]) -> dict[str, torch.Tensor]:
    messages = copy.deepcopy(messages)
    for message in messages:
        for part in message["content"]:
            if isinstance(part, dict) and "path" in part:
                part["path"] = str(IMAGES / part["path"])
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    return dict(processor.apply_chat_template(messages, return_tensors="pt", **options))


def logprobs(
    model: transformers.PreTrainedModel, inputs: dict[str, torch.Tensor], more: list[int]
) -> torch.Tensor:
    """At every position of the prompt and of `more`, for every token."""
    added = torch.tensor([more], dtype=torch.long)
    ends = {"input_ids": added, "attention_mask": added * 0 + 1, "mm_token_type_ids": added * 0}
    longer = {key: torch.cat([inputs[key], end], 1) for key, end in ends.items()}
    return model(**(inputs | longer)).logits[0].float().log_softmax(-1)


def score(
    model: transformers.PreTrainedModel, inputs: dict[str, torch.Tensor], more: list[int]
) -> torch.Tensor:
    ids = torch.tensor(inputs["input_ids"][0, 1:].tolist() + more)
    return logprobs(model, inputs, more)[:-1].gather(1, ids[:, None])[:, 0]


def clear_continuation(
    model: transformers.PreTrainedModel, inputs: dict[str, torch.Tensor]
) -> list[int] | None:
    """The greedy tokens, unless one is special or near a tie."""
    tokens = []
    while len(tokens) < GREEDY_TOKENS:
        values, ids = logprobs(model, inputs, tokens)[-1].topk(2)
        if values[0] - values[1] < MARGIN or not 3 <= ids[0] < 384:
            return None
        tokens.append(ids[0].item())
    return tokens


def make_cases(
    model: transformers.PreTrainedModel, processor: transformers.ProcessorMixin
) -> Json | None:
    """None if some conversation has no question whose continuation is clear."""
    cases = {}
    for name in conversations("", []):
        for start in range(0, 200, 5):
            first = cases["one"]["messages"] if cases else []
            messages = conversations(STORY[start : start + 30], first)[name]
            inputs = encode(processor, messages)
            if tokens := clear_continuation(model, inputs):
                break
        else:
            return None
        scores = [round(value, 4) for value in score(model, inputs, tokens).tolist()]
        cases[name] = {
            "messages": messages,
            "prompt_ids": inputs["input_ids"][0].tolist(),
            "prompt_logprobs": scores[:-GREEDY_TOKENS],
            "greedy_ids": tokens,
            "greedy_logprobs": scores[-GREEDY_TOKENS:],
        }
    return cases


def gap(
    model: transformers.PreTrainedModel, processor: transformers.ProcessorMixin, cases: Json
) -> Json:
    gaps = []
    for case in cases.values():
        ours = score(model, encode(processor, case["messages"]), case["greedy_ids"])
        gaps.append((ours - torch.tensor(case["prompt_logprobs"] + case["greedy_logprobs"])).abs())
    gaps = torch.cat(gaps)
    return {"mean": round(gaps.mean().item(), 5), "worst": round(gaps.max().item(), 5)}


def load(folder: pathlib.Path, dtype: torch.dtype = torch.float32) -> transformers.PreTrainedModel:
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).eval()


def with_faults(folder: pathlib.Path) -> Iterator[tuple[str, transformers.PreTrainedModel]]:
    model = load(folder)
    text = model.config.text_config
    if folder.name == "qwen3.5":
        model.model.language_model.rotary_emb.mrope_section = [8, 0, 0]
    else:
        text.use_bidirectional_attention = None if text.use_bidirectional_attention else "vision"
    yield "the decoder's treatment of images", model
    # A norm cancels what scales all of a patch alike, so each fault changes only half of a tensor.
    for key, tensor in load(folder).state_dict().items():
        if "language_model" in key or key == "lm_head.weight" or tensor.dim() == 0:
            continue
        model = load(folder)
        model.state_dict()[key].view(-1)[::2] *= -1
        yield key, model


def make(name: str) -> None:
    folder = OUTPUT / name
    shutil.rmtree(folder, ignore_errors=True)
    processor = make_processor(name == "qwen3.5")
    for seed in itertools.count():
        make_model(name, processor, seed).save_pretrained(folder)
        if cases := make_cases(load(folder), processor):
            break
    processor.save_pretrained(folder)
    processor.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)

    allowed = gap(load(folder, torch.bfloat16), processor, cases)
    (folder / "expected.json").write_text(json.dumps({"bf16_gap": allowed, "cases": cases}) + "\n")
    for fault, model in with_faults(folder):
        found = gap(model, processor, cases)
        if found["mean"] <= 2 * allowed["mean"] and found["worst"] <= 4 * allowed["worst"]:
            raise AssertionError(f"{name}: the tolerance would let a fault in {fault} through")

    with tempfile.TemporaryDirectory() as scratch:
        source = shutil.copytree(folder, pathlib.Path(scratch, name))
        flags = ["--no-mtp"] if name == "qwen3.5" else []
        gguf_tools.convert_tiny(source, folder / "model.gguf", "bf16", flags)
        gguf_tools.convert(source, folder / "mmproj.gguf", "bf16", ["--mmproj"])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for model_name in MODELS:
        make(model_name)
