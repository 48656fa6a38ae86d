"""Small models for tests, written in ONNX text syntax."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper


def parse(text, *, opset=18, ir_version=10, imports="", **weights):
    """A model from its graph's text. Keyword arrays become initializers; float64 ones as float32."""
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}{", " if imports else ""}{imports}]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    for name, weight in weights.items():
        array = np.asarray(weight)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def weight(rows, columns, seed=1):
    """A matrix that keeps activations near 1."""
    return normal(rows, columns, seed=seed, scale=rows**-0.5)


def saved(model, path):
    onnx.save(model, path)
    return path


def with_names(model):
    """Name each node after its first result, so that tests can speak of `deny1` or `scores`."""
    for node in all_nodes(model.graph):
        node.name = node.name or node.output[0]
    return model


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)
