#!/usr/bin/env python3
"""Writes a checkpoint of a shape in a producer's exact layout, as fast as the disk takes it.

Each tensor repeats a short random pattern. That serves for timing, and says nothing of accuracy.
"""

import argparse
import bisect
import functools
import json
import math
import random
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shape import Config, Weight, read_shape, weights, write_tokenizer

FLOAT_FORMATS = ("bf16", "f16", "f32")
AFFINE_FORMATS = tuple(f"affine{bits}" for bits in (2, 3, 4, 5, 6, 8))
FORMATS = (*FLOAT_FORMATS, "nf4", "fp4", *AFFINE_FORMATS)
ZERO_POINT_FORMATS = ("awq", "gptq", "gptq-act-order", "w4a16", "w8a16")
ZERO_POINT_GROUP = 128
FP8_BLOCK = 128
FP8_DEVIATION = 110  # The largest of a row's codes is then near E4M3's largest.

GROUP = 64  # Weights under one scale: the default of bitsandbytes and of MLX.
NESTED_GROUP = 256
SHARD_BYTES = 2 * 10**9
PATTERN_ELEMENTS = 65_521  # A prime, so that the rows of a matrix differ.
DTYPE_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "U32": 4, "I32": 4}

_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
CODE_TABLES = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": (*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)),
}


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    pattern: bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


def pack(dtype: str, values: Iterable[float]) -> bytes:
    if dtype == "BF16":
        return b"".join(struct.pack("<f", value)[2:] for value in values)
    return b"".join(struct.pack("<e" if dtype == "F16" else "<f", value) for value in values)


@functools.cache
def normal_pattern(dtype: str, deviation: float) -> bytes:
    return pack(dtype, (random.gauss(0, deviation) for _ in range(PATTERN_ELEMENTS)))


@functools.cache
def byte_pattern() -> bytes:
    return random.randbytes(PATTERN_ELEMENTS)


def float_tensors(weight: Weight, dtype: str) -> Iterator[Tensor]:
    if weight.kind in ("norm", "decay"):
        pattern = pack(dtype, [1 if weight.kind == "norm" else -2])
    else:
        pattern = normal_pattern(dtype, weight.shape[-1] ** -0.5)
    yield Tensor(weight.name, dtype, weight.shape, pattern)


def nested_state(quant_type: str, shape: Sequence[int], offset: float) -> bytes:
    """The content of bitsandbytes' quant_state tensor."""
    state = {
        "quant_type": quant_type,
        "blocksize": GROUP,
        "dtype": "bfloat16",
        "shape": list(shape),
        "nested_blocksize": NESTED_GROUP,
        "nested_dtype": "float32",
        "nested_offset": offset,
    }
    return json.dumps(state).encode()


def bitsandbytes_tensors(weight: Weight, quant_type: str) -> Iterator[Tensor]:
    name, elements = f"{weight.module}.weight", math.prod(weight.shape)
    blocks = math.ceil(elements / GROUP)
    nested_blocks = math.ceil(blocks / NESTED_GROUP)
    scale = 2 * weight.shape[1] ** -0.5
    scale_table = pack("F32", ((code / 127.5 - 1) ** 3 for code in range(256)))
    state = nested_state(quant_type, weight.shape, scale)
    yield Tensor(name, "U8", (math.ceil(elements / 2), 1), byte_pattern())
    yield Tensor(f"{name}.absmax", "U8", (blocks,), byte_pattern())
    yield Tensor(f"{name}.quant_map", "F32", (16,), pack("F32", CODE_TABLES[quant_type]))
    yield Tensor(f"{name}.nested_absmax", "F32", (nested_blocks,), pack("F32", [scale / 2]))
    yield Tensor(f"{name}.nested_quant_map", "F32", (256,), scale_table)
    yield Tensor(f"{name}.quant_state.bitsandbytes__{quant_type}", "U8", (len(state),), state)


def affine_tensors(weight: Weight, bits: int) -> Iterator[Tensor]:
    rows, columns = weight.shape
    largest = math.sqrt(3 / columns)
    codes = byte_pattern()
    groups = (rows, columns // GROUP)
    scale = 2 * largest / (2**bits - 1)
    yield Tensor(f"{weight.module}.weight", "U32", (rows, columns * bits // 32), codes)
    yield Tensor(f"{weight.module}.scales", "BF16", groups, pack("BF16", [scale]))
    yield Tensor(f"{weight.module}.biases", "BF16", groups, pack("BF16", [-largest]))


@functools.cache
def shuffled_groups(columns: int) -> bytes:
    groups = [column // ZERO_POINT_GROUP for column in random.sample(range(columns), columns)]
    return struct.pack(f"<{columns}i", *groups)


def zero_point_tensors(weight: Weight, weight_format: str) -> Iterator[Tensor]:
    rows, columns = weight.shape
    module, groups = weight.module, columns // ZERO_POINT_GROUP
    bits = 8 if weight_format == "w8a16" else 4
    scale = pack("F16", [math.sqrt(12 / columns) / 2**bits])
    if weight_format.endswith("a16"):
        yield Tensor(f"{module}.weight_packed", "I32", (rows, columns * bits // 32), byte_pattern())
        yield Tensor(f"{module}.weight_scale", "F16", (rows, groups), scale)
        return
    codes = (columns, rows // 8) if weight_format == "awq" else (columns // 8, rows)
    yield Tensor(f"{module}.qweight", "I32", codes, byte_pattern())
    yield Tensor(
        f"{module}.qzeros",
        "I32",
        (groups, rows // 8),
        b"\x78" if weight_format == "awq" else b"\x67",
    )
    yield Tensor(f"{module}.scales", "F16", (groups, rows), scale)
    if weight_format == "gptq-act-order":
        yield Tensor(f"{module}.g_idx", "I32", (columns,), shuffled_groups(columns))


def mxfp4_tensors(weight: Weight) -> Iterator[Tensor]:
    rows, columns = weight.shape
    exponent = 127 + round(math.log2(columns**-0.5 / 3))
    yield Tensor(f"{weight.module}.weight", "U32", (rows, columns // 8), byte_pattern())
    yield Tensor(f"{weight.module}.scales", "U8", (rows, columns // 32), bytes([exponent]))


@functools.cache
def fp8_pattern() -> bytes:
    sizes = [(code % 8 + 8 * (code > 7)) * 2 ** (max(code // 8, 1) - 10) for code in range(127)]
    draws = (random.gauss(0, FP8_DEVIATION) for _ in range(PATTERN_ELEMENTS))
    return bytes(bisect.bisect(sizes, abs(draw)) - 1 + 128 * (draw < 0) for draw in draws)


def fp8_tensors(weight: Weight, by_block: bool) -> Iterator[Tensor]:
    rows, columns = weight.shape
    scale = columns**-0.5 / FP8_DEVIATION
    scales = pack("F32", (scale * (1 + index / 61) / 1.5 for index in range(61)))
    yield Tensor(weight.name, "F8_E4M3", weight.shape, fp8_pattern())
    if by_block:
        grid = (math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK))
        yield Tensor(f"{weight.name}_scale_inv", "F32", grid, scales)
    else:
        yield Tensor(f"{weight.name}_scale", "F32", (rows, 1), scales)


def tensors(weight: Weight, weight_format: str) -> Iterator[Tensor]:
    """Only MLX packs the embedding and the head. Routers stay in bf16."""
    if weight_format in ZERO_POINT_FORMATS and weight.kind == "linear":
        return zero_point_tensors(weight, weight_format)
    if weight_format.startswith("fp8") and weight.kind == "linear":
        return fp8_tensors(weight, by_block=weight_format == "fp8-block")
    if weight_format == "mxfp4" and weight.mlx_packs:
        return mxfp4_tensors(weight)
    if weight_format in CODE_TABLES and weight.kind == "linear":
        return bitsandbytes_tensors(weight, weight_format)
    if weight_format in AFFINE_FORMATS and weight.mlx_packs:
        return affine_tensors(weight, int(weight_format.removeprefix("affine")))
    dtype = weight_format.upper() if weight_format in FLOAT_FORMATS else "BF16"
    return float_tensors(weight, dtype)


def quantization_keys(weight_format: str) -> Config:
    """What the producer adds to config.json."""
    if weight_format in CODE_TABLES:
        settings = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": weight_format,
            "bnb_4bit_use_double_quant": True,
        }
        return {"quantization_config": settings}
    if weight_format in AFFINE_FORMATS:
        bits = int(weight_format.removeprefix("affine"))
        return {"quantization": {"group_size": GROUP, "bits": bits}}
    if weight_format == "fp8-block":
        blocks = {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
        return {"quantization_config": blocks}
    return {}


def write_shard(path: Path, shard: list[Tensor]) -> None:
    # Wide types first, after a padded header, as safetensors aligns them.
    shard = sorted(shard, key=lambda tensor: -DTYPE_BYTES[tensor.dtype])
    entries, offset = {}, 0
    for tensor in shard:
        span = [offset, offset + tensor.size]
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        offset += tensor.size
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for tensor in shard:
            repeats = math.ceil(min(tensor.size, 2**20) / len(tensor.pattern))
            block = memoryview(tensor.pattern * repeats)
            for start in range(0, tensor.size, len(block)):
                file.write(block[: tensor.size - start])


def write_checkpoint(
    config: Config, weight_format: str, folder: Path, ends_format: str | None = None
) -> None:
    """`ends_format` is another one for the embedding and the head."""
    shards: list[list[Tensor]] = [[]]
    shard_bytes = 0
    for weight in weights(config):
        if shard_bytes >= SHARD_BYTES:
            shards.append([])
            shard_bytes = 0
        is_end = weight.kind in ("embedding", "head")
        for tensor in tensors(weight, (is_end and ends_format) or weight_format):
            shards[-1].append(tensor)
            shard_bytes += tensor.size

    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(folder / name, shard)
        weight_map.update({tensor.name: name for tensor in shard})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config | quantization_keys(weight_format)))
    write_tokenizer(folder, config["vocab_size"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a name in bench/shapes, or a path")
    parser.add_argument(
        "format", choices=(*FORMATS, *ZERO_POINT_FORMATS, "mxfp4", "fp8", "fp8-block")
    )
    parser.add_argument("folder", type=Path, help="a new one")
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists already")
    write_checkpoint(read_shape(options.shape), options.format, options.folder)
