"""Shows what was measured: drift, the baseline's row, and the diagnosis."""

import math
from collections.abc import Collection, Iterator

from onnx_amp.checks import Status
from onnx_amp.graph.summary import Summary
from onnx_amp.metrics.catalog import FLIPS, PARTS
from onnx_amp.metrics.result import OutputResult, ShownSample, TaskResult, Validation
from onnx_amp.options.choices import Precision
from onnx_amp.reports.report import Report
from onnx_amp.reports.section import Block, Cell, Table
from onnx_amp.text import counted, number, percent

_OUTPUTS_SHOWN = 6
_WORST_OUTPUTS_SHOWN = 2
_NODES_SHOWN = 6
_PEAKS_SHOWN = 3
_CONTEXT = 20  # This many characters are shown before the place where two texts part.
_TOLD_BY_CHECKS = PARTS.name, FLIPS.name  # Their figures are sentences.
_ROUTINE_NOTE = "Emulation rounds "  # The explanation of "emulated" says as much as the note that begins so.
_BASELINE = "onnxconverter-common"


def drift(report: Report) -> Iterator[Block]:
    """Yields the outputs' figures against FP32, and how they were measured."""
    if not (validation := report.validation):
        return
    outputs = _outputs_to_show(validation)
    rows = [(output.name, _output_figures(output, _checked_metrics(validation, output.name))) for output in outputs]
    yield Table(("Output", "Against FP32"), rows, self_evident=True)
    if hidden := len(validation.outputs) - len(outputs):
        yield f"{counted(hidden, 'more output')}, with less drift."
    if len(steps := validation.steps) > 1:
        shown = (steps[index] for index in dict.fromkeys([0, len(steps) // 2, len(steps) - 1]))
        yield f"Drift is {', '.join(f'{number(each.drift)} at step {each.step:,}' for each in shown)}."
    yield from provenance(report)


def _outputs_to_show(validation: Validation) -> list[OutputResult]:
    """Returns the outputs to list.

    If there are many, as with a cache, it returns the task's outputs or else the first, and then those that drift most.
    """
    outputs = validation.outputs
    if len(outputs) <= _OUTPUTS_SHOWN:
        return outputs
    leading = (validation.task.outputs if validation.task else [outputs[0].name])[:_WORST_OUTPUTS_SHOWN]
    others = sorted((each for each in outputs if each.name not in leading), key=lambda each: -(each.drift or 0.0))
    return [each for each in outputs if each.name in leading] + others[:_WORST_OUTPUTS_SHOWN]


def task_figures(report: Report, *, every_figure: bool = False) -> Iterator[Block]:
    """Says how the outputs were read, and gives the task's figures: all, or those that no check gives."""
    validation = report.validation
    if not (validation and validation.task):
        return
    task = validation.task
    role = " The verdict rests on this task's checks, and not on drift." if task.replaces_limits else ""
    yield f"{task.name}, from {' and '.join(task.outputs)}: {task.assumed}.{role}"
    table = metric_table(task, () if every_figure else _checked_metrics(validation, task.outputs[0]))
    if table.rows:
        yield table
    if validation.steps:
        yield from (_changed_text(each) for each in task.examples if any(w.model != "both" for w in each.words))


def _changed_text(example: ShownSample) -> str:
    """Returns a sentence that quotes two generations where they part."""
    texts = [
        " ".join(w.text for w in example.words if w.model in ("both", side)) for side in ("reference", "candidate")
    ]
    differences = (index for index, (a, b) in enumerate(zip(*texts, strict=False)) if a != b)
    shared = next(differences, min(map(len, texts)))
    start = max(shared - _CONTEXT, 0)
    reference, candidate = (f"{'...' if start > 0 else ''}{text[start : start + 3 * _CONTEXT]}" for text in texts)
    return f"{example.sample}: {example.caption}. FP32 has '{reference}', and the converted model '{candidate}'."


def provenance(report: Report) -> Iterator[str]:
    """Says which runtime measured the drift, on what data, and how far to trust it."""
    if not (validation := report.validation):
        return
    yield f"Runtime: {validation.runtime}. Data: {validation.data}, in {counted(validation.samples, 'batch')}."
    if measured := [result for result in validation.stress if not math.isnan(result.drift)]:
        yield f"Drift on stress inputs: {', '.join(f'{each.name} {number(each.drift)}' for each in measured)}."
    if sums := validation.low_sums:
        yield f"With FP16 accumulators, drift is {number(sums.drift)} on {counted(sums.items, 'sample')}."
    if predicted := report.prediction:
        worst = f", or {number(predicted.low_sums.drift)} with FP16 accumulators" if predicted.low_sums else ""
        yield f"The emulator predicted a drift of {number(predicted.drift)}{worst}."
    yield from (note for note in validation.notes if note not in report.warnings)
    if validation.weak_evidence:
        yield "Weak evidence: the inputs are synthetic, so real ones may drift more."


def caveats(report: Report) -> Iterator[str]:
    """Yields the notes of the export and of the validation that may change how a verdict is read."""
    notes = (note for part in (report.export, report.validation) if part for note in part.notes)
    return (note for note in notes if note not in report.warnings and not note.startswith(_ROUTINE_NOTE))


def _checked_metrics(validation: Validation, output: str) -> set[str]:
    """Returns the metrics of an output whose figures the table of checks gives already."""
    return {check.name.removesuffix(f" of {output}") for check in validation.checks if check.value is not None}


def _output_figures(output: OutputResult, checked: set[str]) -> str:
    """Lists an output's figures in one line, without those that the table of checks gives."""
    told = {*checked, *_TOLD_BY_CHECKS} - {"drift", "mismatch"}
    parts = [f"{name} {figure.text}" for name, figure in output.metrics.items() if name not in told]
    if output.new_nans or output.new_infinities:
        parts.append(f"{output.new_nans:,} new NaN, {output.new_infinities:,} new infinite")
    return ", ".join(parts)


def metric_table(output: OutputResult | TaskResult, left_out: Collection[str] = ()) -> Table:
    return Table(
        ("Metric", "Value"),
        [(name, figure.text) for name, figure in output.metrics.items() if name not in left_out],
        self_evident=isinstance(output, TaskResult),
    )


def sample_table(output: OutputResult) -> Table:
    rows = [(worst.sample, number(worst.value)) for worst in output.worst_samples]
    return Table(("Worst samples", "Mismatch" if output.drift is None else "Drift"), rows, figures=(1,))


def peak_table(report: Report) -> Table:
    """Lists the largest tensors of each kind. The 16-bit ones are those nearest to overflowing."""
    ordered = sorted(report.peaks, key=lambda tensor: -tensor.peak)
    bounds = {tensor.tensor: number(tensor.peak) for tensor in report.bounds}
    rows = []
    for low, stored_as in (True, "16-bit"), (False, "FP32"):
        for each in [tensor for tensor in ordered if tensor.low is low][:_PEAKS_SHOWN]:
            bound = bounds.get(each.tensor, "none")
            rows.append((each.tensor, stored_as, number(each.peak), _headroom(each.peak), bound))
    return Table(("Largest tensors", "Stored as", "Peak", "Headroom in FP16", "Bound"), rows, figures=(2, 3, 4))


def _headroom(peak: float) -> str:
    """Returns how many times larger the peak could be before it overflows FP16."""
    if not 0 < peak <= Precision.FP16.largest:
        return "none" if peak else ""
    times = Precision.FP16.largest / peak
    return f"{number(times)}x" if times >= 10 else f"{times:.1f}x"


def baseline(report: Report) -> Iterator[Block]:
    """Yields a table that sets the converted model beside onnxconverter-common's."""
    if report.baseline_error:
        yield f"{_BASELINE} gave no usable model: {report.baseline_error}"
    elif report.baseline:
        measured = filter(None, (report.validation, report.prediction))
        converted = next((each for each in measured if each.runtime == report.baseline.runtime), None)
        name = "onnx_amp" if report.plan else "candidate"
        rows = [_converter_row(name, converted, report.summary)] if converted else []
        rows.append(_converter_row(_BASELINE, report.baseline, report.baseline_summary))
        yield Table(("Converter", "Drift", "16-bit arithmetic", "Budget"), rows, figures=(1, 2))
        yield f"Runtime: {report.baseline.runtime}."


def _converter_row(name: str, validation: Validation, summary: Summary | None) -> tuple[Cell, ...]:
    status = Status.PASSED if validation.passed else Status.FAILED
    low = percent(summary.mac_share) if summary else ""
    return name, number(validation.drift), low, status


def diagnosis(report: Report) -> Iterator[Block]:
    """Yields where the error starts, the products that would overflow next, and the nodes that add most drift."""
    if not (trace := report.diagnosis):
        return
    if first := trace.first:
        place = f"{first.node} ({first.op}), tensor {first.tensor}"
        rows = [("starts at", place), ("cause", first.cause), ("remedy", first.remedy)]
        yield Table(("Finding", "Detail"), rows, self_evident=True)
    else:
        yield "No tensor overflows, vanishes or loses its accuracy."
    if overflows := trace.overflows[:_NODES_SHOWN]:
        yield "These products would overflow too, even with that mended. Converting with --data rescales them."
        yield Table(("Reaches", "Op", "Node"), [(number(o.peak), o.op, o.node) for o in overflows], figures=(0,))
    if worst := trace.worst[:_NODES_SHOWN]:
        columns = "Predicted share of the error", "Drift it adds", "Drift after it", "Op", "Node"
        nodes = [
            ("" if n.part is None else percent(n.part), number(n.added), number(n.drift), n.op, n.node) for n in worst
        ]
        yield Table(columns, nodes, figures=(0, 1, 2))
    yield f"Runtime: {trace.runtime}. Traced sample: {trace.sample}."
