"""Checks that the tolerance would catch an adapter that is applied wrongly in one way."""

import dataclasses
from unittest import mock

import layouts
import planted_bugs
import reference
from peft.tuners.lora import LoraLayer
from peft.utils.other import ModulesToSaveWrapper, get_pattern_key


def decoder_layers(model):
    """The adapted projections of the text decoder, by their names in the base."""
    family = model.config.get_text_config().model_type
    return {
        name: module
        for name, module in model.get_base_model().named_modules()
        if isinstance(module, LoraLayer) and layouts.DECODER.match(layouts.locate(name, family)[0])
    }


def scale(config, name):
    rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, name), config.r)
    alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, name), config.lora_alpha)
    return alpha / (rank**0.5 if config.use_rslora else rank)


def wrong_configs(config):
    yield "rsLoRA", {"use_rslora": not config.use_rslora}
    yield "alpha", {"lora_alpha": config.r / 4 if config.use_rslora else config.r}
    for field in ("rank_pattern", "alpha_pattern"):
        pattern = getattr(config, field)
        yield f"{field} sorted", {field: dict(sorted(pattern.items()))}
        yield f"{field} within a word", {field: {".*" + k: v for k, v in pattern.items()}}
        for key in pattern:
            yield f"{field} {key}", {field: {k: v for k, v in pattern.items() if k != key}}


def wrong_scales(model):
    config, layers = model.active_peft_config, decoder_layers(model)
    right = {name: layer.scaling["default"] for name, layer in layers.items()}
    for name in layers:
        yield name, {**right, name: 0.0}
    for bug, changes in wrong_configs(config):
        wrong = dataclasses.replace(config, **changes)
        if (scales := {name: scale(wrong, name) for name in layers}) != right:
            yield bug, scales


def plant_bugs(model):
    """Names each bug while `model` has it."""
    layers = decoder_layers(model)
    for bug, scales in list(wrong_scales(model)):
        for name, layer in layers.items():
            layer.scaling["default"] = scales[name]
        yield bug
    for name, layer in layers.items():
        layer.scaling["default"] = scale(model.active_peft_config, name)
    for name, module in model.named_modules():
        if isinstance(module, ModulesToSaveWrapper):
            with mock.patch.object(module, "forward", module.original_module.forward):
                yield name
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if isinstance(embedding, ModulesToSaveWrapper) and not embedding.weight.equal(head.weight):
        with mock.patch.object(head, "forward", lambda x: x @ embedding.weight.T):
            yield "head tied to the saved embedding"


def check_sensitivity(model, cases, bf16_gap):
    planted_bugs.check_caught(((bug, model) for bug in plant_bugs(model)), cases, bf16_gap)
    assert reference.gap(model, cases)["worst"] < 1e-4, "a planted bug was left in"
