"""An FP32 graph that rounds and overflows as a 16-bit one does.

Every operator computes in FP32, and every tensor that the model stores in 16 bits goes through a Cast down and
a Cast up. That models storage, with products that sum in FP32. `low_sums` models the other kind of accumulator.
`expansion` first writes out the operators that store values inside themselves. None models what an engine fuses.
"""

from typing import NamedTuple

import onnx_ir as ir

from onnx_amp.graph.dtypes import FLOAT, PRECISIONS, tensor_dtype
from onnx_amp.graph.eight_bit import DEQUANTIZERS, scheme_of_product
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.ops import EXACT_OPS, op_of
from onnx_amp.graph.prepare import Prepared, prepare
from onnx_amp.graph.types import forget_inferred_types
from onnx_amp.graph.walk import all_nodes, name_of
from onnx_amp.rewrite.editor import Editor, redirect
from onnx_amp.rewrite.expansion import expanded
from onnx_amp.rewrite.low_sums import low_sums, round_sums
from onnx_amp.rewrite.widen import widen_under_the_same_names


class Rounding(NamedTuple):
    """A place where the emulation rounds."""

    name: str
    """The tensor's name in the model."""
    exact: ir.Value
    dtype: ir.DataType


def emulate(source: ModelSource | Prepared, *, sums_in_fp16: bool = False) -> ir.Model:
    """Returns the emulation of any mixed model. Its inputs and outputs have the same names, and are FP32.

    A prepared source is used up; any other is left alone.
    """
    model = (source if isinstance(source, Prepared) else prepare(source)).model
    names = {node.name for node in low_sums(model)} if sums_in_fp16 else set()
    model = expanded(model)
    products = [node for node in all_nodes(model.graph) if node.name in names] if names else []
    add_rounding(model)
    if products:
        round_sums(model, products)
    forget_inferred_types(model)
    return model


def add_rounding(model: ir.Model) -> list[Rounding]:
    """Rounds each 16-bit tensor of a prepared model, in place. Each name goes to the rounded tensor."""
    was = widen_under_the_same_names(model)
    editor, roundings = Editor(model), []
    for value, dtype in was.items():
        if tensor_dtype(value) and not _is_rounded_already(value, dtype, was, model):
            roundings.append(Rounding(name_of(value), value, dtype))
            readers = value.uses()
            rounded = editor.cast(editor.cast(value, dtype, PRECISIONS[dtype].value), FLOAT, "rounded")
            if value.producer():
                editor.interpose(value, rounded, readers, "exact")
            else:
                redirect(readers, rounded)
    return roundings


def _is_rounded_already(value: ir.Value, dtype: ir.DataType, was: dict[ir.Value, ir.DataType], model: ir.Model) -> bool:
    producer = value.producer()
    if producer is None:
        return value.graph is not model.graph or not value.is_graph_input()
    op = op_of(producer)
    if op in ("Constant", "ConstantOfShape"):
        return True
    if op in DEQUANTIZERS and not value.is_graph_output():  # An 8-bit product reads the bytes, and scales its sum.
        return all(index < 2 and scheme_of_product(reader) for reader, index in value.uses())
    # A Cast that narrowed is an Identity by now, but its input was not of this type. Pad's fill value was once
    # an attribute, and Dropout scales.
    inputs = [each for each in producer.inputs if tensor_dtype(each) is FLOAT]
    return op in EXACT_OPS and op not in ("Pad", "Dropout") and all(was.get(each) is dtype for each in inputs)  # type: ignore[arg-type]
