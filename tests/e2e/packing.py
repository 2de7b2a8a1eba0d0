"""Quantizes a matrix into a producer's layout with torch alone.

Each function returns the tensors to store, by the end of their names, and the weights they mean.
"""

import torch

from random_checkpoint import CODE_TABLES, GROUP, NESTED_GROUP, nested_state


def nearest(table, values):
    return torch.bucketize(values, (table[:-1] + table[1:]) / 2)


def pack_nested_nf4(matrix):
    table = torch.tensor(CODE_TABLES["nf4"], device=matrix.device)
    scale_table = torch.linspace(-1, 1, 256, device=matrix.device) ** 3
    blocks = matrix.reshape(-1, GROUP)

    absmax = blocks.abs().amax(1)
    offset = absmax.mean().item()
    centred = (absmax - offset).reshape(-1, min(NESTED_GROUP, len(absmax)))
    nested_absmax = centred.abs().amax(1, keepdim=True)
    scale_codes = nearest(scale_table, centred / nested_absmax)
    scales = (scale_table[scale_codes] * nested_absmax + offset).reshape(-1, 1)

    codes = nearest(table, blocks / scales)
    first, second = codes.byte().reshape(-1, 2).unbind(1)
    state = nested_state("nf4", matrix.shape, offset)
    tensors = {
        "weight": (first << 4 | second).reshape(-1, 1),
        "weight.absmax": scale_codes.byte().flatten(),
        "weight.quant_map": table,
        "weight.nested_absmax": nested_absmax.flatten(),
        "weight.nested_quant_map": scale_table,
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }
    return tensors, (table[codes] * scales).reshape(matrix.shape)


def pack_affine4(matrix):
    groups = matrix.reshape(len(matrix), -1, GROUP)
    low, high = groups.aminmax(dim=2, keepdim=True)
    # As in MLX, the end of larger magnitude is the bias, so half of the scales are negative.
    biases = torch.where(-low > high, low, high)
    scales = ((low + high - 2 * biases) / 15).bfloat16().float()
    biases = biases.bfloat16().float()

    codes = ((groups - biases) / scales).round().clamp(0, 15)
    first, second = codes.byte().reshape(len(matrix), -1, 2).unbind(2)
    tensors = {
        "weight": (first | second << 4).cpu().view(torch.uint32),
        "scales": scales.squeeze(2).bfloat16(),
        "biases": biases.squeeze(2).bfloat16(),
    }
    return tensors, (codes * scales + biases).reshape(matrix.shape)


def pack_mxfp4(values):
    """Returns the blocks and the scales as gpt-oss stores them, and the values that they mean."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=values.device)
    blocks = values.unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
    nearest = torch.bucketize(
        (blocks.abs() / 2**exponents).contiguous(), (sizes[1:] + sizes[:-1]) / 2
    )
    codes = (nearest + 8 * (blocks < 0)).to(torch.uint8)
    meant = (sizes[nearest] * blocks.sign() * 2**exponents).flatten(-2)
    scales = (exponents[..., 0] + 127).to(torch.uint8).contiguous()
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous(), scales, meant
