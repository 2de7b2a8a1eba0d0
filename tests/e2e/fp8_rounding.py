"""Rounds to FP8 inside transformers, where --kv-cache-type, --activations and --quantize do."""

import re
from collections.abc import Iterable, Iterator

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

LARGEST = 448
NOT_PROJECTIONS = re.compile(r"embed_tokens|lm_head|conv1d|router\.|\.gate\.weight|expert_gate")


def to_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.float().clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float()


def round_rows(values: torch.Tensor) -> torch.Tensor:
    """Each row is scaled so that its largest magnitude becomes FP8's."""
    scales = values.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / LARGEST
    return (to_e4m3(values / scales) * scales).to(values.dtype)


def projections(model: torch.nn.Module, unit: int = 64) -> Iterator[torch.Tensor]:
    """The matrices and banks that --quantize fp8 takes: their columns are a multiple of `unit`."""
    for name, weight in model.named_parameters():
        if weight.ndim >= 2 and weight.shape[-1] % unit == 0 and not NOT_PROJECTIONS.search(name):
            yield weight


class Rounding(TorchFunctionMode):
    """Within it, attention rounds its keys and values if `cache`, and `weights` their inputs.

    The model must use SDPA, and the plain loop over experts.
    """

    def __init__(self, cache: bool = False, weights: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()
        self.cache = cache
        self.storages = {weight.untyped_storage().data_ptr() for weight in weights}
        # What has yet to be rounded. If transformers took another path, the gap would be wrong.
        self.unseen = self.storages | ({"cache"} if cache else set())

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        if function is functional.scaled_dot_product_attention and self.cache:
            self.unseen.discard("cache")
            query, key, value, *rest = arguments
            arguments = (query, to_e4m3(key).to(key.dtype), to_e4m3(value).to(value.dtype), *rest)
        elif function is functional.linear:
            storage = arguments[1].untyped_storage().data_ptr()
            if storage in self.storages:
                self.unseen.discard(storage)
                arguments = (round_rows(arguments[0]), *arguments[1:])
        return function(*arguments, **(keywords or {}))

    def __exit__(self, kind, *rest):
        super().__exit__(kind, *rest)
        assert kind or not self.unseen, "transformers went around the rounding"
