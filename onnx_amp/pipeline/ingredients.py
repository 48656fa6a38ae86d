"""Records what went into a release, for its package and for a later comparison."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnx_amp.exporters.saved_preprocess import describe_preprocessor
from onnx_amp.graph.load import load
from onnx_amp.graph.tensors import StreamedTensor, in_parallel
from onnx_amp.graph.walk import all_graphs
from onnx_amp.reports.release import Ingredients
from onnx_amp.samples import Samples
from onnx_amp.samples.keys import all_keys, joined_hash


def ingredients_of(graphs: Sequence[Path], samples: Samples | None) -> Ingredients:
    jobs = (partial(_digest, tensor) for path in graphs for tensor in _constants(load(path)))
    found = Ingredients(weights=joined_hash(in_parallel(jobs)))
    if samples:
        keys = all_keys(samples)
        found.samples, found.items = joined_hash(keys), len(keys)
        found.preprocessing = describe_preprocessor(samples.preprocessor) if samples.preprocessor else None
    return found


def _constants(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for root in model.graph, *(function.graph for function in model.functions.values()):
        for graph in all_graphs(root):
            yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
            attributes = (attribute for node in graph for attribute in node.attributes.values())
            yield from (each.value for each in attributes if each.type is ir.AttributeType.TENSOR and not each.is_ref())


def _digest(tensor: ir.TensorProtocol) -> str:
    digest = hashlib.sha256()
    if isinstance(tensor, StreamedTensor):
        for piece in tensor.pieces():
            digest.update(piece().data)
    else:
        digest.update(tensor.tobytes())
    return digest.hexdigest()
