"""Says what differs between two releases. It judges nothing."""

from collections import Counter
from collections.abc import Iterator, Mapping

from onnx_amp.formats.plan import Decision
from onnx_amp.metrics.catalog import METRICS, TASK_METRICS
from onnx_amp.reports.engines import kernel_count, last_timings
from onnx_amp.reports.release import Changes, FigureChange, PartChange, ShownValue
from onnx_amp.reports.report import Report
from onnx_amp.text import commonest, counted, number, percent, size, some

_SPELLINGS = {metric.name: metric.show for metric in (*METRICS, *TASK_METRICS.values())}
_PLAN_SETTINGS = "precision", "scheme", "target", "io", "io_names", "weights_only", "opset"
_PARTS_LISTED = 6


def changes(now: Report, earlier: Report) -> Changes:
    """Returns which ingredients of a run differ from an earlier run's, and both runs' figures."""
    new, old = (
        {name: ShownValue(value=value, text=text) for name, value, text in _figures(report)}
        for report in (now, earlier)
    )
    comparisons = _weight_change, _graph_change, sample_change, _preprocessing_change, _plan_change, _version_change
    parts = (compare(now, earlier) for compare in comparisons)
    return Changes(
        parts=[part for part in parts if part],
        figures=[FigureChange(name=name, earlier=old.get(name), now=new.get(name)) for name in new | old],
    )


def sample_change(now: Report, earlier: Report) -> PartChange | None:
    """Returns whether the samples differ, or None if neither run had any."""
    if not (now.validation or earlier.validation):
        return None
    data, was = (report.validation.data if report.validation else "none" for report in (now, earlier))
    detail = data if data == was else f"{data}, was {was}"
    new, old = now.ingredients, earlier.ingredients
    if not (new and old):
        return PartChange(name="samples", changed=None, detail=detail)
    if new.items and old.items and new.items != old.items:
        detail += f"; {counted(new.items, 'item')}, was {old.items:,}"
    return PartChange(name="samples", changed=new.samples != old.samples, detail=detail)


def _weight_change(now: Report, earlier: Report) -> PartChange:
    new, old = now.ingredients, earlier.ingredients
    return PartChange(name="weights", changed=new.weights != old.weights if new and old else None)


def _graph_change(now: Report, earlier: Report) -> PartChange:
    if not (now.plan and earlier.plan):
        return PartChange(name="graph", changed=None)
    if now.plan.graph == earlier.plan.graph:
        return PartChange(name="graph", changed=False)
    new, old = (Counter(decision.op for decision in plan.nodes.values()) for plan in (now.plan, earlier.plan))
    found = [f"{verb} {commonest(ops)}" for verb, ops in (("gains", new - old), ("loses", old - new)) if ops]
    if now.export and earlier.export:
        specs, earlier_specs = ([*export.inputs, *export.outputs] for export in (now.export, earlier.export))
        added = [spec for spec in specs if spec not in earlier_specs]
        gone = [spec for spec in earlier_specs if spec not in specs]
        found += [f"{verb} {some(listed)}" for verb, listed in (("has", added), ("had", gone)) if listed]
    return PartChange(name="graph", changed=True, detail="; ".join(found) or "in names, shapes, wiring or attributes")


def _preprocessing_change(now: Report, earlier: Report) -> PartChange | None:
    new, old = (report.ingredients and report.ingredients.preprocessing for report in (now, earlier))
    if not (new and old):
        return None
    settings = ({**each.load, **each.call, **(each.image or {}), "chat": each.chat} for each in (new, old))
    found = _differences(*settings)
    found += [name for name in new.files | old.files if new.files.get(name) != old.files.get(name)]
    return PartChange(name="preprocessing", changed=bool(found), detail=some(found, _PARTS_LISTED))


def _plan_change(now: Report, earlier: Report) -> PartChange:
    new, old = now.plan, earlier.plan
    if not (new and old):
        return PartChange(name="plan", changed=None)
    found = _differences(*({name: getattr(plan, name) for name in _PLAN_SETTINGS} for plan in (new, old)))
    moves: dict[str, list[str]] = {}
    for name, decision in new.nodes.items():
        form, was = _form(decision), _form(old.nodes.get(name, decision))  # A new node has not moved.
        if form != was:
            moves.setdefault(f"from {was} to {form}", []).append(name)
    found += [f"{counted(len(names), 'node')} {move} ({some(names)})" for move, names in moves.items()]
    return PartChange(name="plan", changed=bool(found), detail="; ".join(found))


def _form(decision: Decision) -> str:
    """Says how a node is computed, as in "rescaled FP16 with FP32 sums"."""
    precision = decision.stored_as
    rescaled = "rescaled " if decision.shifts else ""
    accumulator = " with FP32 sums" if decision.fp32_accumulator else ""
    return f"{rescaled}{precision.upper()}{accumulator}" if precision else "its own type"


def _version_change(now: Report, earlier: Report) -> PartChange:
    if not (now.versions and earlier.versions):
        return PartChange(name="versions", changed=None)
    new, old = (dict(report.versions) for report in (now, earlier))
    if now.validation and earlier.validation:
        new["runtime"], old["runtime"] = now.validation.runtime, earlier.validation.runtime
    found = _differences(new, old)
    return PartChange(name="versions", changed=bool(found), detail="; ".join(found))


def _differences(new: Mapping[str, object], old: Mapping[str, object]) -> list[str]:
    """Lists the settings that differ, each as "name new (was old)"."""
    names = (name for name in {**new, **old} if new.get(name) != old.get(name))
    return [f"{name} {_spelt(new.get(name))} (was {_spelt(old.get(name))})" for name in names]


def _spelt(setting: object) -> str:
    return "none" if setting is None else str(setting)


def _figures(report: Report) -> Iterator[tuple[str, float, str]]:
    """Yields each figure's name, value and text. The most telling come first, since a terminal shows only so many."""
    validation = report.validation
    for name, score in validation.scores().items() if validation else ():
        yield name, score.candidate or 0.0, percent(score.candidate or 0.0)
    if summary := report.summary:
        yield "16-bit share", summary.mac_share, percent(summary.mac_share)
        if summary.eight_bit:
            yield "8-bit share", summary.eight_bit_share, percent(summary.eight_bit_share)
    if proof := report.proof:
        yield "tensors that cannot overflow", proof.proved, f"{proof.proved:,} of {proof.tensors:,}"
    for role in "model", "engine":
        if (file := report.files.get(role)) and file.size:
            yield f"size of the {role}", file.size, size(file.size)
    if (kernels := kernel_count(report)) is not None:
        yield "kernels", kernels, f"{kernels:,}"
    for case, timing in last_timings(report).items():
        suffix = f" of {case}" if case else ""
        yield f"latency{suffix}", timing.median_ms, f"{timing.median_ms:.3f} ms"
        yield f"speed-up{suffix}", timing.speedup, f"{timing.speedup:.2f}x"
    for metric, output, figure in validation.figures() if validation else ():
        if figure.candidate is None:
            yield f"{metric} of {output}", figure.value, _SPELLINGS.get(metric, number)(figure.value)
