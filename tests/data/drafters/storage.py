"""Draws a drafter's weights, and rounds them as nibble and the quantizers do."""

import torch

GROUP = 64
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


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


def fp8(name, weight):
    """Returns the tensors of FP8 in blocks of 128 rows, and the weights that nibble runs."""
    assert weight.shape[-1] <= 128
    blocks = weight.float().unflatten(-2, (-1, min(128, weight.shape[-2])))
    scales = blocks.abs().amax((-2, -1), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {name: codes.flatten(-3, -2), f"{name}_scale_inv": scales[..., 0]}
    return tensors, rounded(name, (codes.float() * scales).flatten(-3, -2))


def nvfp4(name, weight):
    """The same for ModelOpt's NVFP4, which nibble keeps as it is.

    Keys and values stay in bf16. nibble rounds a second copy of them to affine4 for its cache
    writer, and a reference has only one copy.
    """
    if name.endswith(("k_proj.weight", "v_proj.weight")):
        return {name: weight}, rounded(name, weight)
    groups, table = weight.float().unflatten(-1, (-1, 16)), torch.tensor(E2M1)
    global_scale = groups.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / 6 / global_scale).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * global_scale
    codes = ((groups / steps)[..., None] - table).abs().argmin(-1)
    low, high = codes.byte().flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    tensors = {name: low | high << 4, f"{name}_scale": scales, f"{name}_scale_2": global_scale}
    return tensors, (table[codes] * steps).flatten(-2)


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
