"""Exports a PyTorch module: finds its outputs and dynamic axes, records its results, and calls an exporter."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from onnx_amp.errors import InputError, near_names
from onnx_amp.exporters import provenance
from onnx_amp.exporters.captured import (
    BATCH,
    Captured,
    DynamicAxes,
    ExpectedRun,
    Feeds,
    axis_sizes,
    choose_names,
    other_sizes,
    resized_feeds,
)
from onnx_amp.exporters.quiet import blamed_on_input, describe_error, silenced, step
from onnx_amp.exporters.torch_eval import differences_from_eval, eval_copy, fp32_inference, unwrapped
from onnx_amp.exporters.torch_export import export_with_fallback, tidied
from onnx_amp.exporters.torch_flat import FlatModule, Head, as_call, tensors_of
from onnx_amp.exporters.torch_original import TorchOriginal
from onnx_amp.exporters.torch_reads import large_batch_probes
from onnx_amp.exporters.torch_sizes import sizes_kept_symbolic
from onnx_amp.graph.metadata import About
from onnx_amp.options.declared import ExportOptions


@dataclass(frozen=True)
class TorchModel:
    """A module and how it is called. It can be traced, or only run to check an earlier export."""

    module: Any
    example: Any
    options: ExportOptions
    head: Head | None = None
    others: Sequence[Feeds] = ()
    """Further inputs to check the export on, by the graph's names."""
    keeps_sizes_symbolic: bool = False
    about: About | None = None
    # The remaining fields are only passed on to the export's record.
    task: str | None = None
    revision: str | None = None
    left_out: str | None = None
    notes: Sequence[str] = ()

    def original(self) -> TorchOriginal:
        """Returns the FP32 eval model that `trace` checks its graph against, without the cost of a trace."""
        module = unwrapped(self.module)
        with fp32_inference(), silenced(), blamed_on_input(f"Cannot copy {type(module).__name__} for export"):
            flat = FlatModule(eval_copy(module), as_call(self.example), self.options.input_names, self.head)
        return TorchOriginal(flat, flat.example)

    def trace(self) -> Captured:
        notes = [*self.notes, *differences_from_eval(unwrapped(self.module))]
        flat = self.original().flat
        with fp32_inference(), sizes_kept_symbolic(flat.inner) if self.keeps_sizes_symbolic else nullcontext():
            with step("Running the model in PyTorch"):
                outputs = output_names(flat, self.options)
                axes = _dynamic_axes(flat, self.options.dynamic_axes, notes)
                probes = probe_at_several_sizes(flat.probe, flat.example, axes) + large_batch_probes(flat, axes)
                with blamed_on_input("The model fails on its processor's own output"):
                    probes += [flat.probe(feeds) for feeds in self.others]
            # Tracing takes a size of 1 for a constant, and broadcasts accordingly.
            ones = [axis for axis, size in axis_sizes(flat.example, axes).items() if size == 1]
            feeds = resized_feeds(flat.example, axes, dict.fromkeys(ones, 2))
            model, exporter = export_with_fallback(flat, feeds, outputs, axes, self.options, notes)
        provenance.record_classes(model, flat.inner)
        original = TorchOriginal(flat, feeds)
        traced = tidied(Captured(model, exporter, probes, notes, self.task, self.revision, self.left_out, original))
        if self.about:
            self.about.write_to(model)
        return traced


def probe_at_several_sizes(run: Callable[[Feeds], ExpectedRun], example: Feeds, axes: DynamicAxes) -> list[ExpectedRun]:
    """Returns probes at the example's shape, at another that PyTorch accepts, and at a batch of one.

    A batch of one is special, since `squeeze` drops it.
    """
    sizes = axis_sizes(example, axes)
    probes = [run(example)]
    for other in other_sizes(sizes):
        with suppress(Exception):
            probes.append(run(resized_feeds(example, axes, other)))
            break
    if sizes.get(BATCH, 1) != 1:
        with suppress(Exception):
            probes.append(run(resized_feeds(example, axes, {BATCH: 1})))
    return probes


def output_names(flat: FlatModule, options: ExportOptions) -> list[str]:
    """Runs the model on its example, and returns the names for the graph's outputs."""
    with blamed_on_input("The model fails on its example inputs, in eval mode and FP32"):
        own = list(flat.named_outputs(tensors_of(flat.example)))
    if not own:
        raise InputError("The model returns no tensor, nor a tuple, list, dict or dataclass of them.")
    own = [f"{name}_out" if name in flat.example else name for name in own]
    names = choose_names("output", own, options.output_names)
    if shared := [name for name in names if name in flat.example]:
        raise InputError(
            f"'{shared[0]}' names both an input and an output. Rename one with --input-names or --output-names."
        )
    return names


def _dynamic_axes(flat: FlatModule, chosen: DynamicAxes | None, notes: list[str]) -> DynamicAxes:
    """Returns the user's `chosen` axes, or else a batch axis if the model takes another batch size."""
    if chosen is not None:
        return _checked_axes(chosen, flat.example)
    leading = {name: array.shape[0] for name, array in flat.example.items() if array.ndim}
    batch = next(iter(leading.values()), 0)
    axes = {name: {0: BATCH} for name, size in leading.items() if size == batch}
    try:
        flat.probe(resized_feeds(flat.example, axes, {BATCH: batch + 1}))
    except Exception as error:
        notes.append(f"Shapes are fixed, since the model fails on a batch of {batch + 1}. {describe_error(error)}")
        return {}
    return axes


def _checked_axes(chosen: DynamicAxes, example: Feeds) -> DynamicAxes:
    """Checks the user's axes against the example, and returns them with no negative index."""
    axes: DynamicAxes = {}
    sizes: dict[str, int] = {}
    for name, named in chosen.items():
        if name not in example:
            known = f"The inputs are {', '.join(example)}.{near_names(name, example)}"
            raise InputError(f"The dynamic axes name '{name}', which is not an input. {known}")
        shape = example[name].shape
        for index, axis in named.items():
            if not -len(shape) <= index < len(shape):
                raise InputError(f"Input '{name}' has {len(shape)} axes, so axis {index} cannot be dynamic.")
            if sizes.setdefault(axis, shape[index]) != shape[index]:
                raise InputError(
                    f"Axis '{axis}' is both {sizes[axis]} and {shape[index]} in the examples. "
                    "Give axes of different sizes different names in --dynamic."
                )
            axes.setdefault(name, {})[index % len(shape)] = axis
    return axes
