"""Picks the driver for a model."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_amp.errors import InputError
from onnx_amp.execution.driver import Driver
from onnx_amp.execution.generator import find_generator
from onnx_amp.execution.stream import Stream
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.model import Model


def choose_driver(model: Model, graphs: Mapping[str, ir.Model], state: Sequence[str] = ()) -> Driver:
    """Returns the driver that runs the model.

    `graphs` are the model's graphs, either as loaded or as prepared, and `state` is the value of --state.
    """
    generator = find_generator(model, graphs)
    if state and (generator or len(graphs) > 1):
        raise InputError(f"--state is for one graph. Those in {model.label} are connected by name, so leave it out.")
    return Stream(model, graphs, state) if state else generator or Driver(model, graphs)


def load_driver(source: ModelSource, state: Sequence[str] = ()) -> Driver:
    model = Model.at(source)
    return choose_driver(model, model.load(), state)
