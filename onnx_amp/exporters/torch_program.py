"""Exports a program that torch.export has captured already, such as a .pt2 file."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from onnx_amp.errors import InputError
from onnx_amp.exporters import provenance, tidy
from onnx_amp.exporters.captured import BATCH, Captured, DynamicAxes, choose_names
from onnx_amp.exporters.quiet import blamed_on_input, silenced, step
from onnx_amp.exporters.torch_eval import fp32_inference, fp32_on_cpu
from onnx_amp.exporters.torch_export import exporter_name, tidied
from onnx_amp.exporters.torch_flat import Arguments, FlatModule, as_call
from onnx_amp.exporters.torch_module import output_names, probe_at_several_sizes
from onnx_amp.exporters.torch_original import TorchOriginal
from onnx_amp.options.declared import ExportOptions

_LOW_DTYPES = (torch.float16, torch.bfloat16)


def load_program(path: Path) -> Any:
    with step(f"Loading {path}"), blamed_on_input(f"Cannot read {path} as a torch.export program"):
        return torch.export.load(path)


def original_of_program(program: Any, options: ExportOptions) -> TorchOriginal:
    with fp32_inference(), silenced(), blamed_on_input("Cannot run the program"):
        _, flat = _in_fp32(program, options, None)
    return TorchOriginal(flat, flat.example)


def trace_program(program: Any, options: ExportOptions, example: Any = None) -> Captured:
    _refuse_training(program)
    notes = []
    if _has_16_bit_values(program):
        notes.append("The program had 16-bit weights or an autocast; the export is FP32 throughout.")
    with fp32_inference(), step("Exporting with dynamo"), blamed_on_input("Cannot export the program"):
        program, flat = _in_fp32(program, options, example)
        names = list(flat.example)
        axes = _dynamic_axes(program, names)
        probes = probe_at_several_sizes(flat.probe, flat.example, axes)
        model = torch.onnx.export(
            program,
            input_names=names,
            output_names=output_names(flat, options),
            opset_version=options.opset,
            optimize=False,
            verbose=False,
        ).model
    provenance.mark_dynamo_nodes(model, wrapped=False)
    tidy.rename_dimensions(model, _symbol_names(program))
    return tidied(Captured(model, exporter_name("dynamo"), probes, notes, original=TorchOriginal(flat, flat.example)))


def _in_fp32(program: Any, options: ExportOptions, example: Any) -> tuple[Any, FlatModule]:
    """Returns the program in FP32, and the same with the graph's signature."""
    arguments, keywords = _example_call(program, example)
    if _has_16_bit_values(program):
        program = _recaptured_in_fp32(program, arguments, keywords)
    flat = FlatModule(program.module(), (arguments, keywords))
    names = choose_names("input", [node.name for node in _tensor_inputs(program)], options.input_names)
    flat.example = dict(zip(names, flat.example.values(), strict=True))
    return program, flat


def _example_call(program: Any, example: Any) -> Arguments:
    if example is None and program.example_inputs is None:
        raise InputError("The program was saved without example inputs. Pass them to onnx_amp.export.")
    call = program.example_inputs if example is None else as_call(example)
    return pytree.tree_map_only(torch.Tensor, fp32_on_cpu, call)  # type: ignore[no-any-return]


def _nodes(module: Any) -> Iterator[Any]:
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            yield from list(part.graph.nodes)


def _refuse_training(program: Any) -> None:
    """Refuses a program that was captured in train mode. It lacks the branches that eval mode would have taken."""
    for node in _nodes(program.graph_module):
        schema = getattr(node.target, "_schema", None)
        given = dict(zip((a.name for a in schema.arguments), node.args, strict=False)) if schema else {}
        given |= node.kwargs
        # A BatchNorm that tracks no statistics uses the batch's in both modes.
        tracks = given.get("running_mean", True) is not None
        if (given.get("training") or given.get("train")) and tracks and given.get("p") != 0:
            raise InputError(
                f"The program was captured in train mode ({node.name}). Call model.eval() before "
                "torch.export.export, or export the module itself."
            )


def _has_16_bit_values(program: Any) -> bool:
    values = pytree.tree_leaves([node.meta.get("val") for node in _nodes(program.graph_module)])
    return any(getattr(value, "dtype", None) in _LOW_DTYPES for value in values)


def _recaptured_in_fp32(program: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Captures the program again with its weights and casts in FP32, its autocasts off, and the same dynamic axes."""
    module = copy.deepcopy(program.module()).float()
    for node in _nodes(module):
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs),
            lambda a: torch.float32 if isinstance(a, torch.dtype) and a in _LOW_DTYPES else a,
        )
        if node.target is torch.ops.higher_order.wrap_with_autocast:
            node.update_arg(2, False)  # The arguments start with device, dtype and enabled.
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            part.recompile()
    shapes = torch.export.ShapesCollection()
    tensors = [leaf for leaf in pytree.tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
    for tensor, node in zip(tensors, _tensor_inputs(program), strict=True):
        sizes = enumerate(node.meta["val"].shape)
        shapes[tensor] = {index: torch.export.Dim.AUTO for index, size in sizes if not isinstance(size, int)}
    return torch.export.export(module, arguments, keywords, dynamic_shapes=shapes)


def _tensor_inputs(program: Any) -> list[Any]:
    fed = set(program.graph_signature.user_inputs)
    placeholders = program.graph.find_nodes(op="placeholder")
    return [node for node in placeholders if node.name in fed and isinstance(node.meta["val"], torch.Tensor)]


def _symbol_names(program: Any) -> dict[str, str]:
    """Returns a name for each dynamic size, since the program keeps only symbols such as "s77"."""
    names: dict[str, str] = {}
    for node in _tensor_inputs(program):
        for index, size in enumerate(node.meta["val"].shape):
            if not isinstance(size, int):
                is_batch = index == 0 and BATCH not in names.values()
                names.setdefault(str(size), BATCH if is_batch else f"{node.name}_{index}")
    return names


def _dynamic_axes(program: Any, names: list[str]) -> DynamicAxes:
    symbols = _symbol_names(program)
    return {
        name: {index: symbols[str(size)] for index, size in enumerate(node.meta["val"].shape) if str(size) in symbols}
        for name, node in zip(names, _tensor_inputs(program), strict=True)
    }
