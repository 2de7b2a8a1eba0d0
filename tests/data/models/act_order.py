"""Stands in for the calibration that decides which columns are quantized together."""

import re
import zlib

import torch

SAME_INPUT = (
    (r"[kv]_proj$", "q_proj"),
    (r"up_proj$", "gate_proj"),
    (r"w3$", "w1"),
    (r"in_proj_z$", "in_proj_qkv"),
)


def group_indices(module, columns, group, shuffled):
    """The group of each column. Modules that read the same input have the same order."""
    indices = torch.arange(columns, dtype=torch.int32) // group
    if not shuffled:
        return indices
    for pattern, first in SAME_INPUT:
        module = re.sub(pattern, first, module)
    generator = torch.Generator().manual_seed(zlib.crc32(module.encode()))
    return indices[torch.randperm(columns, generator=generator)]


def by_group(weight, indices):
    """`weight` as [rows, groups, columns of a group]."""
    return weight[:, indices.argsort()].unflatten(1, (int(indices.max()) + 1, -1))
