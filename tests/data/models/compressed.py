"""Has compressed-tensors write `pack-quantized` checkpoints, and dequantizes them."""

import act_order
import compressed_tensors
import defuser
import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.quantization.utils import calculate_qparams


def round_to_nearest(name, module):
    arguments = module.quantization_scheme.weights
    columns, shuffled = module.in_features, arguments.actorder == "group"
    indices = act_order.group_indices(name, columns, arguments.group_size or columns, shuffled)
    groups = act_order.by_group(module.weight, indices)
    scale, zero_point = calculate_qparams(*groups.aminmax(dim=-1), arguments)
    module.weight_scale.copy_(scale)
    module.weight_zero_point.copy_(zero_point)
    if shuffled:
        module.weight_g_idx.copy_(indices)
    module.quantization_status = quantization.QuantizationStatus.FROZEN


def write(options, source, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    if model.config.model_type == "qwen3_5_moe_text":
        defuser.convert_model(model, cleanup_original=True)  # It packs only linear layers.
    groups = {
        f"group_{index}": {"targets": [targets], "weights": weights}
        for index, (targets, weights) in enumerate(options.groups.items())
    }
    ignore = ["lm_head", "re:.*gate$", *options.skip]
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


def dequantize(tensors):
    """The name, fp32 values, format and bits of each packed matrix."""
    for module in [name.removesuffix("weight_packed") for name in tensors if "_packed" in name]:
        parts = {n.removeprefix(module): t for n, t in tensors.items() if n.startswith(module)}
        parts["weight_scale"] = parts["weight_scale"].float()
        columns = int(parts["weight_shape"][1])
        bits = 32 * parts["weight_packed"].shape[1] // columns
        group = columns // parts["weight_scale"].shape[1]
        arguments = quantization.QuantizationArgs(
            num_bits=bits, group_size=group, symmetric="weight_zero_point" not in parts
        )
        weight = decompress(parts, arguments)
        assert weight.dtype == torch.float32
        yield module + "weight", weight, f"w{bits}a16-g{group}", bits
