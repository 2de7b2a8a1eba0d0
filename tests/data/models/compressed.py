"""Has compressed-tensors write checkpoints, and dequantizes them."""

import re

import act_order
import compressed_tensors
import defuser
import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def round_to_nearest(name, module):
    arguments = module.quantization_scheme.weights
    columns, shuffled = module.in_features, arguments.actorder == "group"
    indices = act_order.group_indices(name, columns, arguments.group_size or columns, shuffled)
    groups = act_order.by_group(module.weight, indices)
    if arguments.strategy == "tensor":
        groups = module.weight.view(1, -1)
    elif arguments.strategy == "block":
        height, width = arguments.block_structure
        groups = module.weight.unfold(0, height, height).unfold(1, width, width).flatten(2)
    global_scale = getattr(module, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.copy_(generate_gparam(*module.weight.aminmax()))
    scale, zero_point = calculate_qparams(*groups.aminmax(dim=-1), arguments, global_scale)
    module.weight_scale.copy_(scale)
    module.weight_zero_point.copy_(zero_point)
    if shuffled:
        module.weight_g_idx.copy_(indices)
    for unread in ("input_scale", "input_global_scale"):
        if hasattr(module, unread):
            getattr(module, unread).fill_(3)
    module.quantization_status = quantization.QuantizationStatus.FROZEN


def scheme(targets, weights):
    if isinstance(weights, str):
        return quantization.preset_name_to_scheme(weights, [targets])
    return {"targets": [targets], "weights": weights}


def write(options, source, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    if any(name.endswith("experts.gate_up_proj") for name, _ in model.named_parameters()):
        defuser.convert_model(model, cleanup_original=True)  # It packs only linear layers.
    groups = {f"group_{i}": scheme(*group) for i, group in enumerate(options.groups.items())}
    ignore = [*([] if options.head else ["lm_head"]), "re:.*gate$", *options.skip]
    config = quantization.QuantizationConfig(config_groups=groups, ignore=ignore)
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            round_to_nearest(name, module)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def decompress(parts, arguments):
    compressor = compressed_tensors.PackedQuantizationCompressor
    if hasattr(compressor, "decompress_weight"):  # The release that goes with transformers 4.
        return compressor().decompress_weight(parts, arguments)
    scheme = quantization.QuantizationScheme(targets=[], weights=arguments)
    return compressor.decompress(parts, scheme)["weight"]


def dequantize_packed(parts):
    parts["weight_scale"] = parts["weight_scale"].float()
    columns = int(parts["weight_shape"][1])
    bits = 32 * parts["weight_packed"].shape[1] // columns
    group = columns // parts["weight_scale"].shape[1]
    arguments = quantization.QuantizationArgs(
        num_bits=bits, group_size=group, symmetric="weight_zero_point" not in parts
    )
    return decompress(parts, arguments), f"w{bits}a16-g{group}", bits


def arguments_of(module, settings):
    for group in settings["config_groups"].values():
        if any(t == "Linear" or re.match(t.removeprefix("re:"), module) for t in group["targets"]):
            return quantization.QuantizationArgs(**group["weights"])
    raise KeyError(module)


def dequantize_scaled(parts, arguments):
    """It takes the steps of the compressors, which would round 4-bit floats to bf16."""
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    scales, global_scale = parts["weight_scale"], parts.get("weight_global_scale")
    prefix = "mx" if scales.dtype == torch.uint8 else "" if global_scale is None else "nv"
    if (packed := parts.get("weight_packed")) is not None:
        codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        name, bits = prefix + "fp4", 4
    else:
        codes = parts["weight"]
        name, bits = "int8" if codes.dtype == torch.int8 else prefix + "fp8", 8
    scales = decompress_mx_scale(scales) if prefix == "mx" else scales
    weight = quantization.dequantize(
        codes, scales.float(), args=arguments, global_scale=global_scale
    )
    return weight, name, bits


def dequantize(tensors, settings):
    """The name, fp32 values, format and bits of each quantized matrix."""
    for module in [n.removesuffix("weight_scale") for n in tensors if n.endswith("weight_scale")]:
        parts = {n.removeprefix(module): t for n, t in tensors.items() if n.startswith(module)}
        if "weight_shape" in parts:
            weight, *rest = dequantize_packed(parts)
        else:
            weight, *rest = dequantize_scaled(parts, arguments_of(module[:-1], settings))
        assert weight.dtype == torch.float32
        yield module + "weight", weight, *rest
