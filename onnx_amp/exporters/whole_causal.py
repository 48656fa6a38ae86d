"""Describes a causal language model as one graph, which takes a prompt on an empty cache and then each step."""

import inspect
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.exporters.captured import ExpectedGeneration, Feeds, Turn
from onnx_amp.exporters.whole_cache import cache_from, cache_keyword, present_outputs, require_keys_and_values
from onnx_amp.exporters.whole_graph import GraphSpec, Tensors, as_tensors, run_in_pytorch
from onnx_amp.exporters.whole_layout import (
    BATCH_DIM,
    CACHE_LENGTH_AXIS,
    CAUSAL,
    LENGTH,
    PAST,
    PAST_LENGTH,
    PRESENT,
    input_fed_by,
)
from onnx_amp.exporters.whole_tokens import TRACED_BATCH, TRACED_LENGTH, TRACED_PAST, made_up_tokens, token_spans

_TOTAL_LENGTH = f"{PAST_LENGTH} + {LENGTH}"
# Each check has a batch size, and the number of tokens in each call. The first is a padded prompt, three steps and
# a further turn. The second has the least of everything.
_CHECKED = ((3, (7, 1, 1, 1, 2)), (1, (1, 1, 1)))
# Only the last positions are compared. They depend on all the earlier ones, and all logits may take a gigabyte.
_LAST_COMPARED = 16


def describe_causal(model: Any) -> tuple[dict[str, GraphSpec], list[ExpectedGeneration]]:
    """Returns the graph to trace, by file name, and the generations to check it on."""
    text = _left_padded(model, TRACED_BATCH, TRACED_PAST + TRACED_LENGTH)
    require_keys_and_values(model, as_tensors(text))
    prompt, rest = token_spans((TRACED_PAST, TRACED_LENGTH))
    first = run_in_pytorch(_forward, model, _feeds_for_span(text, prompt))
    present = [name for name in first if name.startswith(PRESENT)]
    past = {input_fed_by(name): first[name] for name in present}
    axes = {name: {0: BATCH_DIM, 1: LENGTH} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: BATCH_DIM, 1: _TOTAL_LENGTH}
    axes |= {name: {0: BATCH_DIM, CACHE_LENGTH_AXIS: PAST_LENGTH} for name in past}
    axes |= {name: {0: BATCH_DIM, CACHE_LENGTH_AXIS: _TOTAL_LENGTH} for name in present}
    checks = [
        _expected_generation(model, _left_padded(model, batch, sum(lengths)), lengths) for batch, lengths in _CHECKED
    ]
    return {CAUSAL: GraphSpec(_forward, _feeds_for_span(text, rest) | past, axes)}, checks


def expected_causal_generation(model: Any, prompt: Feeds) -> ExpectedGeneration:
    """Returns what the graph must give on a user's prompt, and then on two steps."""
    ids = prompt["input_ids"]
    mask = prompt.get("attention_mask", np.ones_like(ids)) != 0
    order = np.argsort(mask, axis=1, kind="stable")  # Padding goes first, since tokens are added last.
    added = made_up_tokens(model.config, len(ids), 2)
    ids = np.hstack([np.take_along_axis(ids, order, 1), added])
    mask = np.hstack([np.take_along_axis(mask, order, 1), np.ones_like(added)])
    return _expected_generation(model, _text_feeds(model, ids, mask), (ids.shape[1] - 2, 1, 1))


def _forward(model: Any, tensors: Tensors) -> Tensors:
    cache = cache_from(tensors)
    inputs = {name: tensor for name, tensor in tensors.items() if not name.startswith(PAST)}
    logits = model(**inputs, **{cache_keyword(model): cache}, use_cache=True).logits
    return {"logits": logits, **dict(present_outputs({"": cache}))}


def _left_padded(model: Any, batch: int, length: int) -> Feeds:
    """Returns the feeds of a made-up text, in which each row has two more pads on its left than the one before."""
    mask = (np.arange(length) >= 2 * np.arange(batch)[:, None]).astype(np.int64)
    return _text_feeds(model, made_up_tokens(model.config, batch, length), mask)


def _text_feeds(model: Any, ids: NDArray[np.int64], mask: NDArray[np.int64]) -> Feeds:
    """Returns the feeds for these tokens. A model such as BLOOM takes no positions, and reads them from the mask."""
    text = {"input_ids": ids, "attention_mask": mask}
    if "position_ids" in inspect.signature(model.forward).parameters:
        text["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)
    return text


def _feeds_for_span(text: Feeds, span: slice) -> Feeds:
    """Returns the feeds for one call. The mask also covers the earlier tokens, which are in the cache."""
    return {name: array[:, : span.stop] if name == "attention_mask" else array[:, span] for name, array in text.items()}


def _expected_generation(model: Any, text: Feeds, lengths: tuple[int, ...]) -> ExpectedGeneration:
    logits = model(**as_tensors(text), use_cache=False).logits.numpy()
    one_token = run_in_pytorch(_forward, model, _feeds_for_span(text, slice(1)))  # It gives the cache's shapes.
    empty = {input_fed_by(name): array[:, :, :0] for name, array in one_token.items() if name.startswith(PRESENT)}
    compared = text["attention_mask"].astype(bool)
    compared[:, :-_LAST_COMPARED] = False
    turns = [
        Turn(CAUSAL, _feeds_for_span(text, span), "logits", logits[:, span], compared[:, span])
        for span in token_spans(lengths)
    ]
    return ExpectedGeneration(f"a batch of {len(logits)} and a prompt of {lengths[0]}", empty, turns)
