"""Chooses the power of two that each channel of a layer's activation hands over to its weights."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_amp.analysis.channels import region_of
from onnx_amp.analysis.dataflow import reach
from onnx_amp.graph.eight_bit import Layer
from onnx_amp.planning.histogram import ChannelHistograms

_MOST_BITS = 8


def equalising_for(layers: Sequence[Layer], histograms: ChannelHistograms) -> dict[ir.Node, tuple[int, ...]]:
    """Layers get the same shifts if they read one activation, one region of feature maps, or the same weights."""
    by_node, sharing = {layer.node: layer for layer in layers}, defaultdict[object, list[ir.Node]](list)
    for layer in layers:
        for key in _shared(layer):
            sharing[key].append(layer.node)

    def partners(node: ir.Node) -> list[ir.Node]:
        region = region_of(node)
        in_region = [reader for reader in region.readers if reader in by_node] if region else []
        return in_region + [other for key in _shared(by_node[node]) for other in sharing[key]]

    found: dict[ir.Node, tuple[int, ...]] = {}
    for node in by_node:
        if node not in found:
            group = reach([node], partners)
            found |= dict.fromkeys(group, _shifts([by_node[each] for each in group], histograms))
    return found


def _shared(layer: Layer) -> tuple[object, ...]:
    return layer.reads, (layer.source, layer.input_axis)


def _shifts(layers: Sequence[Layer], histograms: ChannelHistograms) -> tuple[int, ...]:
    """Returns each channel's shift.

    One that is far larger or smaller than the rest hands half of that to its weights, as in SmoothQuant.

    It must be so in both halves of the samples. A feature that few inputs have is loud or faint only by chance.
    """
    halves = np.max([histograms[layer.reads].peaks_of_halves for layer in layers], 0)
    weights = np.max([np.abs(layer.equalised()).max((0, 2)) for layer in layers], 0)
    if not (is_live := (halves > 0).all(0) & (weights > 0)).any():
        return ()
    bits = (np.log2(halves[:, is_live]) - np.log2(weights[is_live])) / 2
    bits = np.rint(bits - np.median(bits)).clip(-_MOST_BITS, _MOST_BITS)
    shifts = np.zeros(len(weights), int)
    shifts[is_live] = bits.min(0).clip(min=0) + bits.max(0).clip(max=0)
    return tuple(shifts.tolist())
