"""Has the producers write checkpoints, and reads their weights back."""

import dataclasses
import functools
import importlib
import itertools
import json
import pathlib
import shutil
import subprocess
import sys
import tempfile

import bitsandbytes.functional as bnb
import bitsandbytes.nn.parametrize
import compressed
import layouts
import mlx.core as mx
import mlx_lm.utils
import numpy
import safetensors.torch
import tokenizers
import torch
import transformers
from recipes import AutoRound, Bnb, Compressed, Fp8, Gptq, Mlx, ModelOpt, Mxfp4
from texts import STORY
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

TOKENS = 384
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]


def byte_level_tokenizer():
    """Like Qwen's and SmolLM2's, it adds no token to a text."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([STORY], trainer)
    return tokenizer


def byte_fallback_tokenizer():
    """Like Llama 2's, it starts a text with <s>."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=SPECIAL_TOKENS + [f"<0x{byte:02X}>" for byte in range(256)],
        show_progress=False,
    )
    learner.train_from_iterator([STORY.replace("é", "e").replace("\n", " ")], trainer)
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(pair) for pair in learned["merges"]]
    tokenizer = tokenizers.Tokenizer(
        models.BPE(learned["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


def write_tokenizer(kind, folder):
    make = {"byte-level": byte_level_tokenizer, "byte-fallback": byte_fallback_tokenizer}[kind]
    make().save(str(folder / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_bnb(options, source, folder, shard_size):
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=options.kind,
        bnb_4bit_use_double_quant=options.nested,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=options.storage,
        llm_int8_skip_modules=options.skip and list(options.skip),
    )
    architecture = json.loads((source / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, architecture).from_pretrained(
        source, quantization_config=quantization, dtype=torch.bfloat16, device_map="cpu"
    )
    fused = any(name.endswith("experts.gate_up_proj") for name in read_tensors(source))
    if options.blobs:
        for experts in [m for name, m in model.named_modules() if name.endswith(".experts")]:
            for bank in ("gate_up_proj", "down_proj"):
                bitsandbytes.nn.parametrize.replace_parameter_4bit(
                    experts, bank, options.nested, options.kind
                )
    layout = {"save_original_format": False} if fused or options.blobs else {}
    model.save_pretrained(folder, max_shard_size=shard_size, **layout)


def write_mlx(options, source, folder):
    saved, rope = json.loads((source / "config.json").read_text()), {}
    if saved["model_type"] == "qwen3_next":  # mlx-lm reads only transformers 4's spelling.
        rope = {k: saved["rope_parameters"][k] for k in ("rope_theta", "partial_rotary_factor")}
    model, config = mlx_lm.utils.load_model(source, model_config=rope)
    model.set_dtype(getattr(mx, options.dtype))
    formats = itertools.cycle(options.formats)

    def next_format(_path, _module):
        bits, group = next(formats)
        return {"bits": bits, "group_size": group}

    bits, group = options.formats[0]
    predicate = next_format if len(options.formats) > 1 else None
    model, config = mlx_lm.utils.quantize_model(
        model,
        config,
        group,
        bits,
        options.mode,
        global_scale=options.mode == "nvfp4",
        quant_predicate=predicate,
    )
    mlx_lm.utils.save_model(folder, model)
    mlx_lm.utils.save_config(config, folder / "config.json")
    shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")


def producer(name):
    """Imports a module that does not work with transformers 4."""
    return importlib.import_module(name)


def run_script(name, *arguments):
    script = pathlib.Path(__file__).with_name(name)
    run = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(run.stdout + run.stderr)


def write_quantized(quantizers, source, folder, shard_size="1GB"):
    """Writes the checkpoint in `source` to `folder`, as Recipe.quantizers says."""
    match quantizers:
        case [None]:
            shutil.copytree(source, folder)
        case [Bnb() as options]:
            write_bnb(options, source, folder, shard_size)
        case [Mxfp4()]:
            producer("gpt_oss_mxfp4").write(source, folder)
        case [
            Mxfp4(),
            Mlx() as options,
        ]:  # MLX converts only the published form, and keeps its experts.
            with tempfile.TemporaryDirectory() as scratch:
                write_quantized([Mxfp4()], source, pathlib.Path(scratch, "published"))
                write_mlx(options, pathlib.Path(scratch, "published"), folder)
        case [Mlx() as options]:
            write_mlx(options, source, folder)
        case [Gptq() as options]:
            run_script("gptq.py", "write", source, folder, json.dumps(dataclasses.asdict(options)))
        case [AutoRound() as options]:
            settings = json.dumps(dataclasses.asdict(options))
            run_script("autoround.py", "write", source, folder, settings)
        case [Fp8() as options]:
            producer("transformers_fp8").write(options, source, folder)
        case [ModelOpt() as options]:
            producer("model_optimizer").write(options, source, folder)
        case [Compressed() as options]:
            compressed.write(options, source, folder)
        case _:
            write_spliced(quantizers, source, folder)


def write_spliced(quantizers, source, folder):
    with tempfile.TemporaryDirectory() as scratch:
        checkpoints = []
        for index, quantizer in enumerate(quantizers):
            part = pathlib.Path(scratch, str(index))
            write_quantized([quantizer], source, part)
            checkpoints.append({name: t.clone() for name, t in read_tensors(part).items()})
    modules = sorted({name.rpartition(".")[0] + "." for name in read_tensors(source)})
    tensors = {}
    for module, checkpoint in zip(modules, itertools.cycle(checkpoints)):
        tensors |= {name: t for name, t in checkpoint.items() if name.startswith(module)}
    shutil.copytree(source, folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def read_tensors(folder):
    tensors = {}
    for path in sorted(folder.glob("model*.safetensors")):
        tensors |= safetensors.torch.load_file(path)
    return tensors


def dequantize_bnb(name, tensors):
    side = {key: tensor for key, tensor in tensors.items() if key.startswith(name + ".")}
    state = bnb.QuantState.from_dict(side, device="cpu")
    shape = state.shape
    # As one row: on CPUs with AVX-512, bitsandbytes misreads blocks that straddle rows.
    state.shape, state.dtype = torch.Size([1, shape.numel()]), torch.float32
    codes = tensors[name].contiguous().view(torch.uint8).reshape(-1, 1)
    return bnb.dequantize_4bit(codes, state).reshape(shape), state.quant_type, 4


def dequantize_mlx_floats(codes, scales, global_scales, columns):
    bits, group = 32 * codes.shape[-1] // columns, columns // scales.shape[-1]
    mode = "nvfp4" if group == 16 else f"mxfp{bits}"
    decode = functools.partial(mx.dequantize, mode=mode, dtype=mx.float32)
    if global_scales is None:
        weight = decode(codes, scales)
    else:
        experts = zip(codes, scales, mx.array(global_scales.numpy()), strict=True)
        weight = mx.stack([decode(c, s, global_scale=g) for c, s, g in experts])
    return torch.from_numpy(numpy.array(weight)), mode, bits


def dequantize_mlx(name, tensors, columns):
    module = name.removesuffix("weight")
    codes = mx.array(tensors[name].numpy())
    if tensors[module + "scales"].dtype == torch.uint8:
        scales = mx.array(tensors[module + "scales"].numpy())
        return dequantize_mlx_floats(codes, scales, tensors.get(module + "global_scale"), columns)
    scales, biases = (mx.array(tensors[module + k].float().numpy()) for k in ("scales", "biases"))
    bits, group = 32 * codes.shape[-1] // columns, columns // scales.shape[-1]
    weight = mx.dequantize(codes, scales, biases, group, bits)
    return torch.from_numpy(numpy.array(weight)), f"affine{bits}-g{group}", bits


def dequantize_by_script(script, folder, tensors, method):
    with tempfile.TemporaryDirectory() as scratch:
        run_script(script, "read", folder, scratch)
        weights = read_tensors(pathlib.Path(scratch))
    for name, weight in weights.items():
        module = name.removesuffix("weight")
        bits = 32 * tensors[module + "qweight"].numel() // weight.numel()
        group = weight.shape[1] // len(tensors[module + "scales"])
        yield name, weight, f"{method}{bits}-g{group}", bits


def dequantize_by_method(folder, tensors, settings):
    match method := settings.get("quant_method"):
        case "awq" | "gptq":
            return dequantize_by_script("gptq.py", folder, tensors, method)
        case "auto-round":
            packing = "awq" if "awq" in settings["packing_format"] else "gptq"
            return dequantize_by_script("autoround.py", folder, tensors, packing)
        case "compressed-tensors":
            return compressed.dequantize(tensors, settings)
        case "fp8":
            return producer("transformers_fp8").dequantize(tensors, settings)
        case "mxfp4":
            return producer("gpt_oss_mxfp4").dequantize(tensors)
        case "modelopt":
            return producer("model_optimizer").dequantize(tensors)
    return ()


def dequantize(folder, like, family):
    """The name, fp32 values, format and bits of each piece of the weights named in `like`."""
    tensors = read_tensors(folder)
    config = json.loads((folder / "config.json").read_text())
    for piece in list(dequantize_by_method(folder, tensors, config.get("quantization_config", {}))):
        tensors.pop(piece[0], None)
        yield piece
    shifted = family.startswith(layouts.QWEN_HYBRIDS) and "quantization" in config  # By mlx-lm.
    for name, tensor in tensors.items():
        if layouts.locate(name, family)[0] not in like:
            continue  # A tensor beside a weight, or part of a vision tower.
        if name + ".absmax" in tensors:
            yield name, *dequantize_bnb(name, tensors)
        elif name.removesuffix("weight") + "scales" in tensors:
            yield name, *dequantize_mlx(name, tensors, layouts.select(like, name, family).shape[-1])
        else:
            names = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
            weight = tensor.float()
            if shifted:
                weight -= layouts.norm_offset(name, family)
                weight = weight.mT if name.endswith("conv1d.weight") else weight
            yield name, weight, names[tensor.dtype], 16


def read_weights(folder, source, family):
    """The fp32 weights of `folder` and their formats, checked against those in `source`."""
    originals = layouts.assemble(read_tensors(source), family)
    pieces, formats = {}, set()
    for name, weight, format_name, bits in dequantize(folder, originals, family):
        original = layouts.select(originals, name, family).float()
        error = (weight - original).norm() / original.norm()
        # A tiny model's router has an outlier in each row, which coarsens the other weights.
        outliers = 3 if layouts.ROUTER.search(name) else 1
        limit = 0.08 if "fp8" in format_name else outliers * 2.4 / 2**bits + 0.01
        assert error < limit, f"{name} is {error:.0%} from the original"
        pieces[name] = weight
        if weight.ndim >= 2 and "conv1d" not in name and not name.endswith("bias"):
            formats.add(format_name)
    weights = layouts.assemble(pieces, family)
    assert weights.keys() == originals.keys()
    return weights, sorted(formats)
