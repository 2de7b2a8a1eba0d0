"""Draws a drafter's weights, and rounds them as nibble and as MLX do."""

import torch

GROUP = 64


def draw(name, shape, norm_offset=0):
    """Weights large enough that a wrong tap, position or norm changes the logits."""
    noise = torch.randn(shape)
    if name.endswith("layer_scalar"):
        weight = 0.8 + 0.05 * noise
    elif "norm" in name:
        weight = 1 + 0.25 * noise - norm_offset
    elif name.endswith("base_kernel"):
        weight = 0.5 + 0.25 * noise
    elif name.endswith(".bias") or "codebook" in name:
        weight = 0.4 * noise
    else:
        gain = 2 if "lm_head" in name or "embed_tokens" in name else 1
        weight = (0.3 if "kernel_projection" in name else gain) * shape[-1] ** -0.5 * noise
    return weight.bfloat16()


def is_packed(name, weight):
    is_router = name.endswith(("mlp.gate.weight", "centroids.weight"))
    is_matrix = weight.is_floating_point() and weight.ndim > 1 and "base_kernel" not in name
    return is_matrix and not is_router and weight.shape[-2] > 1 and weight.shape[-1] % GROUP == 0


def quantize(weight, bits):
    """Returns codes, scales and biases, each with a last axis for the weights of one group."""
    groups = weight.float().unflatten(-1, (-1, GROUP))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    top = 2**bits - 1
    scales, biases = ((high - low) / top).bfloat16().float(), low.bfloat16().float()
    codes = (((groups - biases) * (1 / scales)).clamp(0, top) + 0.5).floor()
    return codes, scales, biases


def rounded(name, weight, bits=4):
    if not is_packed(name, weight):
        return weight.float() if weight.is_floating_point() else weight
    codes, scales, biases = quantize(weight, bits)
    return (codes * scales + biases).flatten(-2)


def mlx_tensors(name, weight, bits):
    if not is_packed(name, weight):
        return {name: weight}
    codes, scales, biases = quantize(weight, bits)
    fields = codes.flatten(-2).long().unflatten(-1, (-1, 32 // bits))
    words = (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.uint32)
    module = name.removesuffix(".weight")
    return {
        name: words,
        f"{module}.scales": scales[..., 0].bfloat16(),
        f"{module}.biases": biases[..., 0].bfloat16(),
    }
