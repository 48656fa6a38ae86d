"""Makes a transformers cache from a graph's inputs, and reads it back as the graph's outputs."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import cache_utils

from onnx_amp.errors import InputError
from onnx_amp.exporters.whole_layout import CACHE_LENGTH_AXIS, PAST, PRESENT


class _AppendOnlyLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """A cache layer that grows by one plain Concat. It never asks whether it is empty, as a trace keeps the answer.

    It is never trimmed either. A sliding window is in the model's mask as well.
    """

    keys: Any
    values: Any
    is_initialized: bool

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        if self.is_initialized:
            keys = torch.cat([self.keys, keys], CACHE_LENGTH_AXIS)
            values = torch.cat([self.values, values], CACHE_LENGTH_AXIS)
        self.keys, self.values, self.is_initialized = keys, values, True
        self.dtype, self.device = keys.dtype, keys.device
        return keys, values

    def get_seq_length(self) -> Any:
        return self.keys.shape[CACHE_LENGTH_AXIS] if self.is_initialized else 0


def cache_from(tensors: Mapping[str, Any], side: str = "") -> Any:
    """Returns a cache that holds the past keys and values among `tensors`. It is empty if there are none.

    `side` is "decoder." or "encoder." in an encoder-decoder.
    """
    cache = cache_utils.DynamicCache()
    cache.layer_class_to_replicate = _AppendOnlyLayer
    while f"{PAST}{len(cache.layers)}.{side}key" in tensors:
        index = len(cache.layers)
        cache.update(tensors[f"{PAST}{index}.{side}key"], tensors[f"{PAST}{index}.{side}value"], index)
    return cache


def present_outputs(sides: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the caches' tensors by output name, layer by layer."""
    for index, layers in enumerate(zip(*(cache.layers for cache in sides.values()), strict=True)):
        for side, layer in zip(sides, layers, strict=True):
            yield f"{PRESENT}{index}.{side}key", layer.keys
            yield f"{PRESENT}{index}.{side}value", layer.values


def cache_keyword(model: Any) -> str:
    """Returns the keyword that takes the cache, which transformers renamed during version 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def require_keys_and_values(model: Any, inputs: Mapping[str, Any]) -> None:
    """Refuses a model whose own cache holds anything else, such as a recurrent state."""
    cache = model(**inputs, use_cache=True).get(cache_keyword(model))
    is_pair = isinstance(cache, cache_utils.EncoderDecoderCache)
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]
    plain = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
    for part in parts:
        layers = part.layers if type(part) is cache_utils.DynamicCache else [part]
        if others := [layer for layer in layers if type(layer) not in plain]:
            held = "no cache" if others[0] is None else f"its state in a {type(others[0]).__name__}"
            raise InputError(
                f"{type(model).__name__} cannot be exported whole: it keeps {held}, and --whole needs the keys and "
                "values of attention. Export one forward pass without --whole, or a step as file.py:function."
            )
