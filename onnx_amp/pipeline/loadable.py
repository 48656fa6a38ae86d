"""Finds whether Triton can load a graph: as an engine, or else as an ONNX model with a kernel for every node."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.load import load
from onnx_amp.graph.ops import CAST_OPS, op_of
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.walk import all_nodes, all_values, present_inputs
from onnx_amp.options.choices import IO, Flavor, PrecisionName, Target
from onnx_amp.options.declared import ConvertTable, Policy, RunOptions
from onnx_amp.pipeline.definition import Pipeline, Stage
from onnx_amp.planning.conflicts import target_conflicts
from onnx_amp.planning.policy import settle_policy
from onnx_amp.planning.targets import onnxruntime_loads_in_bf16
from onnx_amp.rewrite.emulation import emulate
from onnx_amp.runtimes.inferred import output_shapes
from onnx_amp.runtimes.sessions import Serving
from onnx_amp.runtimes.tensorrt import library
from onnx_amp.text import some

_BF16 = ir.DataType.BFLOAT16


def why_no_engine(flavor: Flavor | None, scalars: Sequence[str]) -> str | None:
    """Returns why Triton gets the ONNX model. `scalars` names the inputs and outputs of rank 0."""
    if flavor is None:
        return "no engine was built"
    if flavor is not Flavor.TENSORRT:
        return f"Triton does not load {flavor.product} engines"
    # Triton's TensorRT backend compares ranks, and a config has no way to say rank 0.
    if names := list(map(repr, scalars)):
        return f"Triton cannot serve an engine with a scalar. To serve it, give {some(names)} the shape [1]"
    return None


def options_for_package(pipeline: Pipeline, options: RunOptions, graphs: Sequence[Path]) -> dict[str, Target | IO]:
    """Returns the options that make the package load, where the user left them open and the defaults would not.

    Only BF16 needs any. ONNX Runtime runs an FP16 node that has no kernel in FP32, but refuses a BF16 one. Its
    backend in Triton takes no BF16 input either, which is what a generator's cache would become.
    """
    policy, _ = settle_policy(ConvertTable.among(options.given))
    if Stage.PACKAGE not in pipeline.stages or policy.precision is not PrecisionName.BF16:
        return {}
    needed: dict[str, Target | IO] = {"target": Target.BOTH, "io": IO.KEEP}
    needed = {name: value for name, value in needed.items() if name not in policy.given}
    return needed if needed and _packages_onnx(pipeline, options, graphs) else {}


def _packages_onnx(pipeline: Pipeline, options: RunOptions, graphs: Sequence[Path]) -> bool:
    """Returns whether the package will hold an ONNX model in place of an engine."""
    if Stage.BUILD not in pipeline.stages:
        return True
    flavor = None
    with suppress(UnavailableError):  # The build stage reports that.
        flavor = library.choose(options.flavor)
    ports = (spec for model in map(load, graphs) for spec in (*input_specs(model), *output_specs(model)))
    return why_no_engine(flavor, [spec.name for spec in ports if spec.shape == ()]) is not None


def loaded_shapes(path: Path, model: ir.Model, serving: Serving) -> dict[str, list[int]]:
    """Returns the outputs' shapes as the backend will see them, or raises InputError if it cannot load the model."""
    ports = (*model.graph.inputs, *model.graph.outputs)
    if in_bf16 := [repr(value.name) for value in ports if value.dtype is _BF16 and not value.is_initializer()]:
        raise InputError(
            f"Triton's ONNX Runtime backend takes no BF16 input or output, such as {some(in_bf16)}. "
            "Keep them in FP32, as --io keep does for an FP32 model"
        )
    prepared = prepare(path)
    if not any(value.dtype is _BF16 for value in all_values(prepared.model.graph)):
        return output_shapes(path, serving)
    if lacking := list(dict.fromkeys(_without_bf16_kernel(prepared.model))):
        raise InputError(
            f"ONNX Runtime has no BF16 kernel for {some(lacking, 6)}. "
            f"Convert the FP32 model with --target {Target.BOTH}, which keeps those nodes in FP32"
        )
    # The CPU provider has few BF16 kernels. The emulation has the same operators, opsets and shapes.
    return output_shapes(emulate(prepared), serving)


def _without_bf16_kernel(model: ir.Model) -> Iterator[str]:
    """Yields the op type, or a description, of each node that ONNX Runtime would refuse in BF16."""
    for node in filter(_has_bf16, all_nodes(model.graph)):
        if not onnxruntime_loads_in_bf16(node):
            yield op_of(node)
    policy = Policy(precision=PrecisionName.BF16, target=Target.ONNXRUNTIME)
    for node, _ in target_conflicts(Dataflow(model), policy):
        if op_of(node) not in CAST_OPS and _has_bf16(node):
            yield "a norm that is partly FP32"


def _has_bf16(node: ir.Node) -> bool:
    return any(value.dtype is _BF16 for value in (*present_inputs(node), *node.outputs))
