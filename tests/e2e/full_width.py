"""A random model of a few layers in transformers: it writes a checkpoint, and scores tokens."""

import contextlib
import copy
import gc
import itertools
import json
import re

import torch
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from fp8_rounding import Rounding, projections, round_rows
from packing import pack_affine4, pack_mxfp4, pack_nested_nf4
from random_checkpoint import quantization_keys
from shape import Weight, is_hybrid, weights, write_tokenizer

# Attention is then as sharp as a trained model's. Spread evenly over thousands of positions, its
# output would be too small for a wrong angle or page to show.
QUERY_KEY_GAIN = 1.7
POSITIONS_AT_ONCE = 1024  # Bounds the memory of the logits.

torch.backends.cudnn.allow_tf32 = False  # The reference's convolutions are in fp32 too.


def is_gemma(config):
    return config["model_type"].startswith("gemma")


class Scale(Weight):
    """One of Gemma's vectors, whose name does not end in ".weight"."""

    @property
    def name(self):
        return self.module


def stored_tensors(model):
    scalars = [(name, b) for name, b in model.named_buffers() if name.endswith(".layer_scalar")]
    return dict([*model.named_parameters(), *scalars])


def gemma_weights(model):
    """As `weights`. transformers lists a tied head only as the embedding."""
    for name, tensor in stored_tensors(model).items():
        module, shape = name.removesuffix(".weight"), tuple(tensor.shape)
        if len(shape) == 3:
            bank, _, part = name.rpartition(".")
            parts = ["down"] if part == "down_proj" else ["gate", "up"]
            matrix = (shape[1] // len(parts), shape[2])
            for expert, each in itertools.product(range(shape[0]), parts):
                yield Weight("linear", f"{bank}.{expert}.{each}_proj", matrix)
        elif len(shape) == 1:
            yield (Scale if module == name else Weight)("norm", module, shape)
        elif "embed_tokens" in name:
            yield Weight("embedding", module, shape)
        else:
            yield Weight("router" if "router" in name else "linear", module, shape)


def gemma_factor(weight, config, device):
    """Undoes Gemma's own scales, so that its activations are as large as the others'."""
    if weight.kind == "embedding" or weight.module.endswith("q_norm"):
        return weight.shape[-1] ** -0.5
    if weight.module.endswith("router.scale"):
        return config["hidden_size"] ** 0.5
    if weight.module.endswith("post_feedforward_layernorm_2"):
        return 0.3  # Or the routes that rounding flips would make up most of the tolerance.
    if weight.module == "model.norm":  # With one sign, the tied head would repeat its input.
        return torch.randn(weight.shape, device=device).sign()
    return 1


def random_weight(weight, config, device):
    values = torch.randn(weight.shape, device=device)
    if weight.kind == "norm":
        # A head's norm undoes the gain of its projection.
        gain = QUERY_KEY_GAIN if weight.module.endswith(("q_norm", "k_norm")) else 1
        values = gain * (1 + 0.2 * values)
        if is_hybrid(config) and "linear_attn" not in weight.module:
            values -= 1  # The model adds it again.
    elif weight.kind == "decay":
        values = 1.5 * values - 2.5  # The heads remember from a few tokens to thousands.
    elif weight.kind != "embedding":
        gain = QUERY_KEY_GAIN if weight.module.endswith(("q_proj", "k_proj")) else 1
        values *= gain * weight.shape[-1] ** -0.5
    if is_gemma(config):
        values *= gemma_factor(weight, config, device)
    return values.bfloat16().float()


def set_dtype(model, dtype):
    """model.to(dtype) would round the RoPE frequencies too."""
    for tensor in stored_tensors(model).values():
        tensor.data = tensor.data.to(dtype)


def parameter_of(model, weight):
    """In memory, transformers stacks a layer's experts, with each one's gate above its up."""
    expert = re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj", weight.module)
    if not expert:
        module, _, name = weight.name.rpartition(".")
        return getattr(model.get_submodule(module), name)
    bank, index = model.get_submodule(expert[1]), int(expert[2])
    gate, up = bank.gate_up_proj[index].chunk(2)
    return {"gate": gate, "up": up, "down": bank.down_proj[index]}[expert[3]]


@torch.no_grad()
def write_model(config, weight_format, folder, device):
    """Returns the model in fp32, with the weights that the checkpoint in `folder` means.

    For "fp8" the checkpoint is in bf16, and means what --quantize fp8 makes of it.
    """
    if config["model_type"] == "gpt_oss":
        return write_gpt_oss(config, folder, device)
    torch.manual_seed(0)
    with torch.device(device):
        # The plain loop over experts runs in fp32 on every device.
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**copy.deepcopy(config)), experts_implementation="eager"
        ).eval()
    set_dtype(model, torch.float32)

    stored = {}
    for weight in gemma_weights(model) if is_gemma(config) else weights(config):
        values = random_weight(weight, config, device)
        tensors = {}
        if weight_format == "nf4" and weight.kind == "linear":
            tensors, values = pack_nested_nf4(values)
        elif weight_format == "affine4" and weight.mlx_packs:
            tensors, values = pack_affine4(values)
        elif weight_format != "bf16":
            stored[weight.name] = values.bfloat16().cpu()
            if weight_format == "fp8" and weight.kind == "linear":
                values = round_rows(values)
        stored |= {f"{weight.module}.{name}": tensor.cpu() for name, tensor in tensors.items()}
        parameter_of(model, weight).copy_(values)

    if weight_format == "bf16":
        set_dtype(model, torch.bfloat16)
        model.save_pretrained(folder)
        set_dtype(model, torch.float32)
    else:
        config = config | quantization_keys(weight_format)
        if is_gemma(config):  # Versions of transformers differ in how they spell its full layers.
            (folder / "config.json").write_text(json.dumps(config))
        else:
            AutoConfig.for_model(**config).save_pretrained(folder)
        save_file(stored, folder / "model.safetensors")
    write_tokenizer(folder, config["vocab_size"])
    gc.collect()
    torch.cuda.empty_cache()  # The server needs what the random weights have left.
    return model


def random_for_gpt_oss(name, shape, config, device):
    """A bank is [experts, columns, rows]."""
    values = torch.randn(shape, device=device)
    gain = config["swiglu_limit"] / 2  # One up in twenty is then clamped.
    if name.endswith("sinks"):
        return 4 + 2 * values
    if name.endswith("bias"):
        return (1 if "gate_up" in name else 0.2) * values
    if "norm" in name:
        return 1 + 0.2 * values
    if "embed_tokens" in name:
        return values
    # YaRN's factor makes attention sharp already, and larger experts would let the routes that
    # rounding flips make up most of the tolerance.
    factor = gain if "gate_up" in name else gain**-2 if "down_proj" in name else 1
    return factor * shape[1] ** -0.5 * values


@torch.no_grad()
def write_gpt_oss(config, folder, device):
    """As `write_model`, in the published layout."""
    torch.manual_seed(0)
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**copy.deepcopy(plain)), experts_implementation="eager"
        ).eval()
    set_dtype(model, torch.float32)
    stored = {}
    for name, tensor in model.named_parameters():
        values = random_for_gpt_oss(name, tensor.shape, config, device).bfloat16()
        if values.ndim == 3:
            blocks, scales, by_row = pack_mxfp4(values.mT.float())
            stored |= {f"{name}_blocks": blocks.cpu(), f"{name}_scales": scales.cpu()}
            values = by_row.mT
        else:
            stored[name] = values.cpu()
        tensor.copy_(values)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors")
    write_tokenizer(folder, config["vocab_size"])
    return model


def score_states(model, hidden, tokens):
    """For each of `tokens`: its log-probability, and that of the likeliest token."""
    actual, likeliest = [], []
    slices = hidden[: len(tokens)].split(POSITIONS_AT_ONCE), tokens.split(POSITIONS_AT_ONCE)
    for states, targets in zip(*slices, strict=True):
        logits = model.lm_head(states)
        if cap := getattr(model.config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        logprobs = logits.float().log_softmax(1)
        actual += logprobs.gather(1, targets[:, None]).flatten().tolist()
        likeliest += logprobs.amax(1).tolist()
    return actual, likeliest


def last_states(model, tokens):
    if model.config.model_type != "gpt_oss":
        return model.model(tokens, use_cache=False).last_hidden_state
    # Attention with sinks holds all of its scores at once, so it goes through a cache in slices.
    cache = DynamicCache(config=model.config)
    slices = tokens.split(POSITIONS_AT_ONCE, dim=1)
    outputs = [model.model(part, past_key_values=cache, use_cache=True) for part in slices]
    return torch.cat([output.last_hidden_state for output in outputs], dim=1)


@torch.no_grad()
def score(model, sequences):
    """`score_states` of each sequence's tokens after the first."""
    scores = []
    tensors = [torch.tensor(tokens, device=model.device) for tokens in sequences]
    # Short ones share a pass, since the loop over experts is slow. Padding follows their tokens.
    for short, group in itertools.groupby(tensors, lambda tokens: len(tokens) < POSITIONS_AT_ONCE):
        for batch in [list(group)] if short else [[tokens] for tokens in group]:
            hidden = last_states(model, pad_sequence(batch, batch_first=True)[:, :-1])
            scores += [score_states(model, h, t[1:]) for h, t in zip(hidden, batch, strict=True)]
    return scores


def score_in_both_precisions(model, sequences, fp8_cache=False, fp8_activations=False):
    """`score` in fp32, and in bf16 with the roundings to FP8. It leaves the model in bf16."""
    exact = score(model, sequences)
    set_dtype(model, torch.bfloat16)
    rounding = Rounding(fp8_cache, projections(model) if fp8_activations else ())
    with rounding if fp8_cache or fp8_activations else contextlib.nullcontext():
        return exact, score(model, sequences)
