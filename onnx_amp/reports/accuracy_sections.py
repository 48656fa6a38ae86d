"""What was measured: drift, the baseline's row, and the diagnosis."""

from collections.abc import Iterator

from onnx_amp.accuracy.metrics.result import OutputResult, Validation
from onnx_amp.checks import Status
from onnx_amp.graph.summary import Summary
from onnx_amp.reports.report import Report
from onnx_amp.reports.section import Block, Cell, Table
from onnx_amp.reports.wording import plural, share, small

_OUTPUTS_SHOWN = 6
_NODES_SHOWN = 8
_BASELINE = "onnxconverter-common"


def drift(report: Report) -> Iterator[Block]:
    if not (validation := report.validation):
        return
    outputs = validation.outputs
    if len(outputs) > _OUTPUTS_SHOWN:
        outputs = sorted(outputs, key=lambda output: -(output.drift or 0.0))[:_OUTPUTS_SHOWN]
        yield f"The {len(outputs)} outputs that drift most, of {len(validation.outputs)}:"
    rows = [(output.name, _figures(output)) for output in outputs]
    yield Table(("Output", "Against FP32"), rows, self_evident=True)
    yield from provenance(report)


def provenance(report: Report) -> Iterator[str]:
    """Who measured the drift, on what, and how far to trust it."""
    if not (validation := report.validation):
        return
    yield f"Runtime: {validation.runtime}. Data: {validation.data}, {plural(validation.samples, 'run')}."
    if report.prediction:
        yield f"The emulator predicted a drift of {small(report.prediction.drift)}."
    notes = [note for note in validation.notes if note not in report.warnings]
    if validation.weak_evidence and not any("weak" in note.casefold() for note in validation.notes):
        notes.append("Weak evidence: the inputs are synthetic, so real ones may drift more.")
    yield from notes


def _figures(output: OutputResult) -> str:
    parts = [f"{name} {figure.text}" for name, figure in output.metrics.items()]
    if output.new_nans or output.new_infinities:
        parts.append(f"{output.new_nans:,} new NaN, {output.new_infinities:,} new infinite")
    return ", ".join(parts)


def baseline(report: Report) -> Iterator[Block]:
    if report.baseline_error:
        yield f"{_BASELINE} gave no usable model: {report.baseline_error}"
    elif report.baseline:
        ours = report.validation
        if report.prediction and report.prediction.runtime == report.baseline.runtime:
            ours = report.prediction
        name = "onnx_amp" if report.plan else "candidate"
        rows = [_row(name, ours, report.summary)] if ours else []
        rows.append(_row(_BASELINE, report.baseline, report.baseline_summary))
        columns = "Converter", "Drift", "16-bit arithmetic", "Budget", "Runtime"
        yield Table(columns, rows, figures=(1, 2))


def _row(name: str, validation: Validation, summary: Summary | None) -> tuple[Cell, ...]:
    status = Status.PASSED if validation.passed else Status.FAILED
    low = share(summary.mac_share) if summary else ""
    return name, small(validation.drift), low, status, validation.runtime


def diagnosis(report: Report) -> Iterator[Block]:
    if not (traced := report.diagnosis):
        return
    if first := traced.first:
        rows = [("first at", f"{first.node} ({first.op}), tensor {first.tensor}")]
        rows += [(first.kind, first.cause), ("remedy", first.remedy)]
        yield Table(("Finding", "Detail"), rows, self_evident=True)
    else:
        yield "No tensor overflows, vanishes or loses its accuracy."
    if worst := traced.worst[:_NODES_SHOWN]:
        nodes = [(small(node.added), small(node.drift), node.op, node.node) for node in worst]
        yield Table(("Adds", "Drift", "Op", "Node"), nodes, figures=(0, 1))
    yield f"Runtime: {traced.runtime}. Traced sample: {traced.sample}."
