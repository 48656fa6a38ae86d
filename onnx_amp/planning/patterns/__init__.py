"""Numerically sensitive structures. A matcher yields the nodes that must stay FP32, each with the reason."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.planning.patterns.constants import extreme_constants
from onnx_amp.planning.patterns.coordinates import angles, counts, positions
from onnx_amp.planning.patterns.differences import differences
from onnx_amp.planning.patterns.masks import softmax_masks
from onnx_amp.planning.patterns.norms import guarded_denominators, magnitudes, normalisations
from onnx_amp.planning.patterns.quantised import integer_products, quantised_layers
from onnx_amp.planning.patterns.risks import risky_products
from onnx_amp.planning.patterns.states import carried_states

__all__ = ["counts", "differences", "extreme_constants", "risky_products", "sensitive_structures"]
_MATCHERS = (
    quantised_layers,
    integer_products,
    normalisations,
    guarded_denominators,
    magnitudes,
    angles,
    positions,
    softmax_masks,
    carried_states,
)


def sensitive_structures(flow: Dataflow) -> Iterator[tuple[ir.Node, str]]:
    """Yields each matched node with its reason. Where two matchers find one node, the first gives the reason."""
    for matcher in _MATCHERS:
        yield from matcher(flow)
