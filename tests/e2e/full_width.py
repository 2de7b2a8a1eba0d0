"""A random model of a few layers in transformers: it writes a checkpoint, and scores tokens."""

import gc
import itertools
import re

import torch
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from packing import pack_affine4, pack_nested_nf4
from random_checkpoint import quantization_keys
from shape import is_hybrid, weights, write_tokenizer

# Attention is then as sharp as a trained model's. Spread evenly over thousands of positions, its
# output would be too small for a wrong angle or page to show.
QUERY_KEY_GAIN = 1.7
POSITIONS_AT_ONCE = 1024  # Bounds the memory of the logits.

torch.backends.cudnn.allow_tf32 = False  # The reference's convolutions are in fp32 too.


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
    return values.bfloat16().float()


def set_dtype(model, dtype):
    """model.to(dtype) would round the RoPE frequencies too."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def parameter_of(model, weight):
    """In memory, transformers stacks a layer's experts, with each one's gate above its up."""
    expert = re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj", weight.module)
    if not expert:
        return model.get_parameter(weight.name)
    bank, index = model.get_submodule(expert[1]), int(expert[2])
    gate, up = bank.gate_up_proj[index].chunk(2)
    return {"gate": gate, "up": up, "down": bank.down_proj[index]}[expert[3]]


@torch.no_grad()
def write_model(config, weight_format, folder, device):
    """Returns the model in fp32, with the weights that the checkpoint in `folder` means."""
    torch.manual_seed(0)
    with torch.device(device):
        # The plain loop over experts runs in fp32 on every device.
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), experts_implementation="eager"
        ).eval()
    set_dtype(model, torch.float32)

    stored = {}
    for weight in weights(config):
        values = random_weight(weight, config, device)
        tensors = {}
        if weight_format == "nf4" and weight.kind == "linear":
            tensors, values = pack_nested_nf4(values)
        elif weight_format == "affine4" and weight.mlx_packs:
            tensors, values = pack_affine4(values)
        elif weight_format != "bf16":
            stored[weight.name] = values.bfloat16().cpu()
        stored |= {f"{weight.module}.{name}": tensor.cpu() for name, tensor in tensors.items()}
        parameter_of(model, weight).copy_(values)

    if weight_format == "bf16":
        set_dtype(model, torch.bfloat16)
        model.save_pretrained(folder)
        set_dtype(model, torch.float32)
    else:
        AutoConfig.for_model(**config, **quantization_keys(weight_format)).save_pretrained(folder)
        save_file(stored, folder / "model.safetensors")
    write_tokenizer(folder, config["vocab_size"])
    gc.collect()
    torch.cuda.empty_cache()  # The server needs what the case before has left.
    return model


def score_states(model, hidden, tokens):
    """For each of `tokens`: its log-probability, and that of the likeliest token."""
    actual, likeliest = [], []
    slices = hidden[: len(tokens)].split(POSITIONS_AT_ONCE), tokens.split(POSITIONS_AT_ONCE)
    for states, targets in zip(*slices, strict=True):
        logprobs = model.lm_head(states).float().log_softmax(1)
        actual += logprobs.gather(1, targets[:, None]).flatten().tolist()
        likeliest += logprobs.amax(1).tolist()
    return actual, likeliest


@torch.no_grad()
def score(model, sequences):
    """`score_states` of each sequence's tokens after the first."""
    scores = []
    tensors = [torch.tensor(tokens, device=model.device) for tokens in sequences]
    # Short ones share a pass, since the loop over experts is slow. Padding follows their tokens.
    for short, group in itertools.groupby(tensors, lambda tokens: len(tokens) < POSITIONS_AT_ONCE):
        for batch in [list(group)] if short else [[tokens] for tokens in group]:
            padded = pad_sequence(batch, batch_first=True)
            hidden = model.model(padded[:, :-1], use_cache=False).last_hidden_state
            scores += [score_states(model, h, t[1:]) for h, t in zip(hidden, batch, strict=True)]
    return scores


def score_in_both_precisions(model, sequences):
    """`score` in fp32, and in bf16. It leaves the model in bf16."""
    exact = score(model, sequences)
    set_dtype(model, torch.bfloat16)
    return exact, score(model, sequences)
