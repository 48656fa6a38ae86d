"""An operator that moves values sends each element's gradient back to where the element came from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.graph.composite import SCATTERS, reduction_of
from onnx_amp.runtimes.kernels import Content
from onnx_amp.tuning.gradients.call import Gradient, RecordedCall, is_differentiable, rule, scattered, summed_to


@rule("Cast CastLike Dropout Flatten Identity Reshape Squeeze Unsqueeze")
def _reshape(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    return gradient if isinstance(call.x, list) else gradient.reshape(call.x.shape)


@rule("Transpose")
def _transpose(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    order = call.setting("perm", range(gradient.ndim)[::-1])
    return np.ascontiguousarray(gradient.transpose(np.argsort(order)))


@rule("Expand")
def _expand(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    return summed_to(gradient, call.x.shape)


@rule("Concat")
def _concat(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    axis = call.setting("axis")
    start = sum(each.shape[axis] for each in call.inputs[:index])
    return gradient.take(range(start, start + call.inputs[index].shape[axis]), axis)


@rule(
    "CenterCropPad Compress ConcatFromSequence DepthToSpace Gather GatherElements GatherND Pad ReverseSequence "
    "SequenceAt SequenceConstruct SequenceErase SequenceInsert Slice SpaceToDepth Split SplitToSequence Tile Trilu",
    of_every_result=True,
)
def _by_moving_places(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    """Runs the operator on each element's flat index, to find where the elements of its result came from.

    The indices count from 1, so that a 0 stands for an element that came from another input.
    """
    if call.op == "Pad" and call.setting("value"):
        return None
    source = call.inputs[index]
    zeros = {
        other: _shaped_like(each, np.zeros(_size(each))) for other, each in enumerate(call.inputs) if _is_float(each)
    }
    places = _flat(call.rerun(zeros | {index: _shaped_like(source, np.arange(1.0, _size(source) + 1))}))
    found = scattered(gradient, places.astype(np.intp), [_size(source) + 1])[1:]
    return found if isinstance(source, list) else found.reshape(source.shape)


@rule(SCATTERS)
def _scatter(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    if reduction_of(call.node) == "none":
        return _by_moving_places(call, index, gradient)
    if reduction_of(call.node) != "add":
        return None
    if index == 0:
        return gradient
    if call.op == "ScatterND":
        return np.asarray(gradient[tuple(np.moveaxis(call.inputs[1], -1, 0))])
    return call.kernels.compute("GatherElements", gradient, call.inputs[1], axis=call.setting("axis", 0))


@rule("TopK")
def _top_k(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    found = np.zeros(call.x.shape, np.float32)
    np.put_along_axis(found, call.kernels.run(call.node, call.inputs, results=2)[1], gradient, call.setting("axis", -1))
    return found


@rule("MaxPool")
def _max_pool(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    if call.setting("storage_order"):
        return None
    return scattered(gradient, call.kernels.run(call.node, call.inputs, results=2)[1], call.x.shape)


def _is_float(content: Content) -> bool:
    return is_differentiable(content) or (isinstance(content, np.ndarray) and content.dtype.kind == "f")


def _size(content: Content) -> int:
    return sum(each.size for each in content) if isinstance(content, list) else int(content.size)


def _flat(content: Content) -> NDArray[Any]:
    return np.concatenate([each.ravel() for each in content]) if isinstance(content, list) else np.ravel(content)


def _shaped_like(content: Content, flat: NDArray[Any]) -> Content:
    """Returns the `flat` numbers in the form of the content, which is a tensor or a sequence."""
    if not isinstance(content, list):
        return flat.reshape(content.shape)
    parts = np.split(flat, np.cumsum([each.size for each in content])[:-1])
    return [part.reshape(each.shape) for part, each in zip(parts, content, strict=True)]
