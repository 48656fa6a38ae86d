"""Shows what was done to the model: export, precision, and the reasons for FP32."""

from collections.abc import Iterator
from dataclasses import replace

from onnx_amp.formats.plan import Plan
from onnx_amp.formats.scheme import SCHEMES
from onnx_amp.graph.summary import Summary
from onnx_amp.options.choices import Precision
from onnx_amp.reports.reasons import fp32_reasons
from onnx_amp.reports.report import Report
from onnx_amp.reports.section import Block, Table, abridged
from onnx_amp.text import commonest, counted, percent, size, some

_REASONS_SHOWN = 8
_OPS_IN_A_REASON = 3
_NO_WORK = "Cast", "Constant"


def export_facts(report: Report) -> Iterator[Block]:
    if not (export := report.export):
        return
    if export.exporter != "none":
        revision = f" at {export.revision[:10]}" if export.revision else ""
        checked = f"; outputs match {export.where_matched}" if export.where_matched else ""
        yield f"{export.source}{revision}, by {export.exporter}, opset {export.opset}{checked}"
    if report.command == "export":
        rows = [("task", export.task)] if export.task else []
        rows += [("input", spec) for spec in export.inputs] + [("output", spec) for spec in export.outputs]
        if export.batchnorms or export.folded_batchnorms:
            rows.append(("BatchNorm", f"{export.batchnorms} in the graph, {export.folded_batchnorms} folded"))
        yield Table(("Part", "Value"), rows, self_evident=True)
    yield from (note for note in export.notes if note not in report.warnings)


def precision(report: Report) -> Iterator[Block]:
    if not (summary := report.summary):
        return
    if kind := summary.eight_bit:
        products = counted(sum(getattr(nodes, kind) for nodes in summary.ops.values()), "product")
        yield f"{kind.upper()}: {percent(summary.eight_bit_share)} of multiply-accumulates, in {products}"
    if summary.packed_macs:
        yield f"Weights: {weight_sizes(summary)}"
    yield shares(summary)
    yield from repairs(report)
    if report.command == "inspect":
        yield op_table(summary)
        if any(nodes.other for nodes in summary.ops.values()):
            yield (
                "The columns give the type of a node's result. One that gives integers, as Shape does, counts under "
                "the type that it reads, or under Other if it reads integers too."
            )
        return
    counts = {op: nodes.fp16 + nodes.bf16 for op, nodes in summary.ops.items() if op not in _NO_WORK}
    if low := {op: count for op, count in counts.items() if count}:
        yield f"{summary.precision.upper()} nodes: {commonest(low)}"


def repairs(report: Report) -> Iterator[str]:
    """Yields what the conversion did to keep the model accurate, and what its searches took."""
    if report.plan and (rescaled := sum(1 for decision in report.plan.nodes.values() if decision.shifts)):
        yield f"Rescaled by powers of two to stay in range: {counted(rescaled, 'node')}"
    if report.summary and (count := report.summary.fp32_accumulators):
        yield f"16-bit with an FP32 accumulator: {counted(count, 'product')}"
    if report.quantising and report.quantising.techniques:
        yield f"To lessen the drift, it uses {', '.join(report.quantising.techniques)}."
    yield from search_outcomes(report)
    for search in report.searches:
        cut = ", when its time ran out" if search.timed_out else ""
        judged = "Some samples were held out." if search.held_out_samples else "No sample was held out."
        yield f"The search took {counted(search.trials, 'trial')} and {search.seconds:.0f} s{cut}. {judged}"


def search_outcomes(report: Report) -> Iterator[str]:
    """Says what each search left in a wider type than was asked for."""
    if report.search and report.search.kept:
        yield f"The search moved {counted(len(report.search.kept), 'node')} back to FP32, for accuracy."
    if report.quantising and (kept := report.quantising.search.kept):
        yield f"The search left {counted(len(kept), 'layer')} in 16 bits, for accuracy: {some(kept, 2)}."
    elif report.quantising and report.plan and (scheme := report.plan.scheme):
        # A layer that misses the budget in 4 bits gets 8, and does not count as left.
        if scheme.is_for_weights:
            yield "Every matrix that can be quantised has 8 bits or fewer. Convolutions, biases and norms never do."
        else:
            yield f"Every layer that can be quantised is {scheme.name.upper()}."


def proof(report: Report) -> Iterator[Block]:
    """Yields how far the proof against overflow got, and what it rests on."""
    if (found := report.proof) and found.proved:
        if found.first:
            yield f"Of {found.tensors:,} tensors in 16 bits, {found.proved:,} are safe if the others stay finite."
            yield "The others may well do so, but only samples can test that."
        if found.assumptions:
            yield f"The proof against overflow assumes that {'; '.join(found.assumptions)}."


def shares(summary: Summary) -> str:
    """Says in one line how much of the arithmetic and of the weights is in 16 bits or fewer."""
    if summary.precision is Precision.FP32:
        return f"Nothing is 16-bit; {size(summary.weight_bytes)} of weights"
    parts = [f"{percent(summary.mac_share)} of multiply-accumulates"] if summary.macs else []
    parts += [f"{percent(summary.weight_share)} of weight bytes"] if summary.weight_bytes else []
    held = f": {', '.join(parts)}" if parts else ""
    or_less = " or less" if summary.eight_bit else ""
    return f"{summary.precision.upper()}{or_less}{held}; {counted(summary.casts, 'cast')}"


def weight_sizes(summary: Summary) -> str:
    return ", ".join(f"{size(count)} in {bits} bits" for bits, count in sorted(summary.bytes_by_bits.items()))


def op_table(summary: Summary) -> Table:
    counts = {op: nodes.model_dump() for op, nodes in summary.ops.items()}
    names = {name: name.upper() for name in (*SCHEMES, "fp16", "bf16", "fp32")} | {"other": "Other"}
    kinds = [kind for kind in names if any(nodes[kind] for nodes in counts.values())]
    rows = [
        (op, *(f"{counts[op][kind]:,}" if counts[op][kind] else "" for kind in kinds))
        for op in sorted(counts, key=lambda op: (-sum(counts[op].values()), op))
    ]
    return Table(("Op", *(names[kind] for kind in kinds)), rows, figures=range(1, len(kinds) + 1))


def kept_in_fp32(report: Report) -> Iterator[Block]:
    """Yields the reasons why nodes stayed in FP32. Only `inspect` lists them all."""
    if not report.plan or report.plan.precision is Precision.FP32:
        return
    table = reason_table(report.plan)
    folds = report.command != "inspect" and len(table.rows) > _REASONS_SHOWN + 1  # Folding takes a line too.
    if table.rows:
        yield from abridged(
            replace(table, self_evident=True),
            _REASONS_SHOWN if folds else len(table.rows),
            lambda hidden: f"{counted(hidden, 'more reason')}: see the plan, or the page that --html writes.",
        )


def reason_table(plan: Plan) -> Table:
    rows = [(commonest(group.ops, _OPS_IN_A_REASON), group.reason) for group in fp32_reasons(plan)]
    return Table(("Nodes", "Why"), rows)
