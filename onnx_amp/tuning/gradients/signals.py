"""The gradients of the operators that resample an image or a sound, or that follow it through time."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_amp.tuning.gradients.call import Gradient, RecordedCall, along, rule, scattered

_LONGEST_POOLED = 2048
_GRID_NUDGE = 2.0**-6  # The grid's slope is measured by moving it about this share of a pixel.


@rule("Resize Upsample")
def _resize(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    """Undoes the resizing one axis at a time. Resizing a ramp tells where along that axis each element comes from."""
    is_cropped = call.setting("coordinate_transformation_mode") == "tf_crop_and_resize"
    if index or is_cropped or call.setting("mode") == "cubic" or call.setting("antialias"):
        return None
    x = call.x
    for axis, size in enumerate(x.shape):
        if size != gradient.shape[axis]:
            ramp = np.broadcast_to(along(axis, np.arange(size, dtype=x.dtype), x.ndim), x.shape)
            line = tuple(slice(None) if each == axis else 0 for each in range(x.ndim))
            sources = call.rerun({0: np.ascontiguousarray(ramp)})[line].clip(0, size - 1)
            shape = (*gradient.shape[:axis], size, *gradient.shape[axis + 1 :])
            places = np.arange(math.prod(shape)).reshape(shape)
            far = gradient * along(axis, sources % 1, x.ndim)
            parts = (np.floor(sources), gradient - far), (np.ceil(sources), far)
            near, other = (scattered(part, places.take(ends.astype(int), axis), shape) for ends, part in parts)
            gradient = near + other
    return gradient


@rule("AveragePool")
def _average_pool(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    """Undoes the averaging one axis at a time. Pooling the identity matrix gives the weights of that axis."""
    sizes = call.x.shape[2:]
    if max(sizes) > _LONGEST_POOLED:
        return None
    for axis, size in enumerate(sizes):
        settings = {name: call.setting(name) for name in call.node.attributes}
        own = {name: each[axis :: len(sizes)] for name, each in settings.items() if isinstance(each, list | tuple)}
        weights = call.kernels.compute("AveragePool", np.eye(size, dtype=np.float32)[:, None], **settings | own)[:, 0]
        gradient = np.moveaxis(np.tensordot(gradient, weights, (2 + axis, 1)), -1, 2 + axis)
    return gradient


@rule("GridSample")
def _grid_sample(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    image, grid = call.inputs
    sizes = np.array(image.shape[:1:-1], np.float32)
    if index:
        nudges = np.diag(_GRID_NUDGE / sizes)
        changes = (call.rerun({1: grid + nudge}) - call.rerun({1: grid - nudge}) for nudge in nudges)
        slopes = np.stack([(gradient * change).sum(1) for change in changes], -1)
        return np.asarray(slopes * sizes / (2 * _GRID_NUDGE))
    padding = call.setting("padding_mode", "zeros")
    if call.setting("mode", "linear") not in ("linear", "bilinear") or padding == "reflection":
        return None
    points = (grid + 1) * (sizes - 1) / 2 if call.setting("align_corners") else ((grid + 1) * sizes - 1) / 2
    points = points.clip(0, sizes - 1) if padding == "border" else points
    planes = np.arange(len(image) * image.shape[1]).reshape(*image.shape[:2], *[1] * len(sizes)) * int(sizes.prod())
    found = np.zeros(image.shape, np.float32)
    for corner in itertools.product((0, 1), repeat=len(sizes)):
        pixels = np.floor(points) + corner
        weights = ((1 - np.abs(points - pixels)) * (pixels >= 0) * (pixels < sizes)).prod(-1)
        places = np.ravel_multi_index(tuple(np.moveaxis(pixels.astype(int), -1, 0)[::-1]), image.shape[2:], "clip")
        found += scattered(gradient * weights[:, None], planes + places[:, None], image.shape)
    return found


@rule("STFT")
def _short_time_fourier(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    signal, window = call.x, call.input(2)
    if index or signal.shape[2:] not in ((), (1,)):
        return None
    length = int(call.input(3).item()) if window is None else len(window)
    frames = length * np.fft.ifft(gradient[..., 0] + 1j * gradient[..., 1], length).real
    starts = np.arange(len(signal))[:, None] * signal.shape[1] + np.arange(frames.shape[1]) * call.inputs[1].item()
    return scattered(frames * (1 if window is None else window), starts[..., None] + np.arange(length), signal.shape)


@rule("LSTM", of_every_result=True)
def _lstm(call: RecordedCall, index: int, gradient: Gradient) -> Gradient | None:
    """Backpropagates through time. It covers the usual activations, and sequences of full length."""
    x, lengths = call.x, call.input(4)
    is_unusual = {"clip", "input_forget", "layout"} & {name for name in call.node.attributes if call.setting(name)}
    is_usual = list(call.setting("activations", [])) in ([], *(["Sigmoid", "Tanh", "Tanh"] * n for n in (1, 2)))
    is_cut = lengths is not None and (lengths != len(x)).any()
    if index not in (0, 5, 6) or is_unusual or not is_usual or is_cut or call.input(7) is not None:
        return None
    states = call.kernels.run(call.node, call.inputs, results=1)[0]
    found = [_through_time(call, direction, states[:, direction], gradient) for direction in range(states.shape[1])]
    return np.asarray(sum(each[0] for each in found) if index == 0 else np.stack([each[index - 4] for each in found]))


def _through_time(call: RecordedCall, direction: int, states: NDArray[Any], gradient: Gradient) -> tuple[Gradient, ...]:
    """Returns the gradients of the inputs, the first hidden state and the first cell, for one direction."""
    weights, recurrent, bias = call.inputs[1][direction], call.inputs[2][direction], call.input(3)
    order = slice(None, None, -1 if direction or call.setting("direction") == "reverse" else 1)
    zeros = np.zeros_like(states[0])
    hidden, cell = (zeros if call.input(place) is None else call.inputs[place][direction] for place in (5, 6))
    sums = call.x[order] @ weights.T + np.concatenate([hidden[None], states[order][:-1]]) @ recurrent.T
    *gated, candidate = np.split(sums if bias is None else sums + bias[direction].reshape(2, -1).sum(0), 4, -1)
    (input_gate, output_gate, forget_gate), candidate = (
        (0.5 + 0.5 * np.tanh(each / 2) for each in gated),
        np.tanh(candidate),
    )
    cells = [cell]
    for step in range(len(states)):
        cells.append(forget_gate[step] * cells[-1] + input_gate[step] * candidate[step])
    squashed = np.tanh(cells[1:])
    slopes = (
        candidate * input_gate * (1 - input_gate),
        squashed * output_gate * (1 - output_gate),
        cells[:-1] * forget_gate * (1 - forget_gate),
    )
    gates = np.concatenate([*slopes, input_gate * (1 - candidate**2)], -1)

    of_hidden, of_cell = (gradient[direction] if call.result == result else zeros for result in (1, 2))
    for step in reversed(range(len(states))):
        of_hidden = of_hidden + (gradient[:, direction][order][step] if call.result == 0 else 0)
        of_cell = of_cell + of_hidden * output_gate[step] * (1 - squashed[step] ** 2)
        gates[step] *= np.concatenate([of_cell, of_hidden, of_cell, of_cell], -1)
        of_hidden, of_cell = gates[step] @ recurrent, of_cell * forget_gate[step]
    return (gates @ weights)[order], of_hidden, of_cell
