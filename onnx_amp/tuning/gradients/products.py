"""A product is linear in each operand, so its gradient is a product with the other one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.graph.products import Product
from onnx_amp.tuning.gradients.call import Gradient, RecordedCall, rule, summed_to


@rule("MatMul")
def _matmul(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    first, second = call.inputs
    if second.ndim == 1:
        second, gradient = second[:, None], gradient[..., None]
    if first.ndim == 1:
        first, gradient = first[None], gradient[..., None, :]
    if index == 0 and second.ndim == 2:  # This spares a transposed copy of a layer's weights.
        found = _gemm_of(call, gradient.reshape(-1, second.shape[1]), second, transB=1)
    elif index == 0:
        found = summed_to(_matmul_of(call, gradient, second.swapaxes(-1, -2)), first.shape)
    else:
        found = summed_to(_matmul_of(call, first.swapaxes(-1, -2), gradient), second.shape)
    return found.reshape(call.inputs[index].shape)


@rule("Gemm")
def _gemm(call: RecordedCall, index: int, gradient: Gradient) -> Gradient:
    product, turns_first, turns_second = Product(call.node), call.setting("transA", 0), call.setting("transB", 0)
    if index == 2:
        return summed_to(gradient * product.beta, call.inputs[2].shape)
    if index == 0:
        found = _gemm_of(call, gradient, call.inputs[1], transB=1 - turns_second)
    else:
        found = _gemm_of(call, call.x, gradient, transA=1 - turns_first)
    return product.alpha * (found.T if (turns_first, turns_second)[index] else found)


@rule("Einsum")
def _einsum(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    letters = Product(call.node).letters([each.ndim for each in call.inputs])
    if letters is None or len(set(letters[index])) < len(letters[index]):  # A repeated letter takes a diagonal.
        return None
    shape, own = call.inputs[index].shape, letters[index]
    others = [(letters[place], each) for place, each in enumerate(call.inputs) if place != index]
    terms, operands = zip((letters[-1], gradient), *others, strict=True)
    shared = "".join(letter for letter in own if letter in "".join(terms))
    found = np.einsum(f"{','.join(terms)}->{shared}", *operands, optimize=True)
    found = np.expand_dims(found, [axis for axis, letter in enumerate(own) if letter not in shared])
    return summed_to(np.broadcast_to(found, np.broadcast_shapes(found.shape, shape)), shape)


@rule("Conv")
def _conv(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    if index:
        return None
    weights, window = call.inputs[1], _window(call)
    if set(window["strides"]) == {1} and window["group"] == 1:  # ONNX Runtime's Conv is the faster of the two.
        flipped = np.flip(weights.swapaxes(0, 1), tuple(range(2, weights.ndim)))
        padded = call.kernels.compute("Conv", gradient, flipped, pads=(_window_span(call) - 1).tolist() * 2, **window)
    else:
        padded = call.kernels.compute("ConvTranspose", gradient, weights, **window)
    return _cropped(padded, _front_pads(call, call.y, call.x), call.x.shape[2:])


@rule("ConvTranspose")
def _conv_transpose(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    if index:
        return None
    padded = _cropped(gradient, -_front_pads(call, call.x, call.y), _padded_sizes(call, call.x))
    return call.kernels.compute("Conv", padded, call.inputs[1], **_window(call))


@rule("Attention")
def _attention(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    """Covers Attention without a past or a soft cap.

    Given the identity matrix for its values, the operator returns its probabilities, with any mask applied.
    """
    if any(call.input(place) is not None for place in (4, 5)) or call.setting("softcap"):
        return None
    heads, shared = call.setting("q_num_heads"), call.setting("kv_num_heads")
    queries, keys, values = map(_by_head, call.inputs[:3], (heads, shared, shared))
    identity = np.broadcast_to(np.eye(keys.shape[2], dtype=keys.dtype), (*keys.shape[:3], keys.shape[2]))
    weights = _by_head(call.rerun({2: _as_laid_out(identity, call.x.ndim)}), heads)
    gradient, group = _by_head(gradient, heads), queries.shape[1] // keys.shape[1]
    scores = gradient @ values.repeat(group, 1).swapaxes(-1, -2)
    scores = weights * (scores - (scores * weights).sum(-1, keepdims=True))
    if index == 3:
        mask = call.inputs[3]
        return summed_to(scores[..., : mask.shape[-1]], mask.shape)
    scores *= call.setting("scale", queries.shape[-1] ** -0.5)
    if index == 0:
        return _as_laid_out(scores @ keys.repeat(group, 1), call.x.ndim)
    found = scores.swapaxes(-1, -2) @ queries if index == 1 else weights.swapaxes(-1, -2) @ gradient
    return _as_laid_out(found.reshape(*keys.shape[:2], group, *found.shape[2:]).sum(2), call.x.ndim)


@rule("RotaryEmbedding")
def _rotate(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    """Rotates the gradient the other way. The tables of sines and cosines count as constants."""
    return None if index else call.rerun({0: gradient, 2: -call.inputs[2]})


def _matmul_of(call: RecordedCall, first: NDArray[Any], second: NDArray[Any]) -> Gradient:
    return call.kernels.compute("MatMul", *(np.ascontiguousarray(x, np.float32) for x in (first, second)))


def _gemm_of(call: RecordedCall, first: NDArray[Any], second: NDArray[Any], **turns: int) -> Gradient:
    operands = (np.asarray(each, np.float32) for each in (first, second, [0]))
    return call.kernels.compute("Gemm", *operands, **turns)


def _window(call: RecordedCall) -> dict[str, Any]:
    """Returns the attributes that a convolution shares with its transpose."""
    ones = [1] * (call.x.ndim - 2)
    return {
        "strides": list(call.setting("strides", ones)),
        "dilations": list(call.setting("dilations", ones)),
        "group": Product(call.node).groups,
    }


def _window_span(call: RecordedCall) -> NDArray[Any]:
    """Returns how many positions the kernel spans along each axis, with its dilation."""
    return np.asarray(np.multiply(_window(call)["dilations"], np.subtract(call.inputs[1].shape[2:], 1)) + 1)


def _padded_sizes(call: RecordedCall, coarse: NDArray[Any]) -> NDArray[Any]:
    """Returns the sizes that the windows cover together. The `coarse` tensor has one position for each window."""
    return np.asarray(np.multiply(_window(call)["strides"], np.subtract(coarse.shape[2:], 1)) + _window_span(call))


def _front_pads(call: RecordedCall, coarse: NDArray[Any], fine: NDArray[Any]) -> NDArray[Any]:
    """Returns the padding at the start of each axis of the `fine` tensor, over which the windows slide."""
    axes, mode = fine.ndim - 2, call.setting("auto_pad", "NOTSET")
    if not mode.startswith("SAME") and call.setting("output_shape") is None:
        return np.array(call.setting("pads", [0] * axes)[:axes])
    total = (_padded_sizes(call, coarse) + call.setting("output_padding", 0) - fine.shape[2:]).clip(0)
    return np.asarray(total // 2 if mode == "SAME_UPPER" else total - total // 2)


def _cropped(image: NDArray[Any], starts: NDArray[Any], sizes: Any) -> NDArray[Any]:
    """Returns the part of these `sizes` that begins at `starts`, with zeros wherever that lies outside the image."""
    before, after = (-starts).clip(0), (starts + sizes - image.shape[2:]).clip(0)
    if before.any() or after.any():
        image = np.pad(image, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    spans = (slice(start, start + size) for start, size in zip(starts + before, sizes, strict=True))
    return np.ascontiguousarray(image[(slice(None), slice(None), *spans)])


def _by_head(tensor: NDArray[Any], heads: int | None) -> NDArray[Any]:
    """Returns the tensor as [batch, heads, positions, features]."""
    return tensor if tensor.ndim == 4 or not heads else tensor.reshape(*tensor.shape[:2], heads, -1).swapaxes(1, 2)


def _as_laid_out(by_head: NDArray[Any], rank: int) -> NDArray[Any]:
    """Undoes `_by_head`, for an operator whose inputs have this rank."""
    joined = by_head if rank == 4 else by_head.swapaxes(1, 2).reshape(len(by_head), by_head.shape[2], -1)
    return np.ascontiguousarray(joined)
