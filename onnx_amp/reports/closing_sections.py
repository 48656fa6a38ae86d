"""Answers what a user asks after the verdict: what did I gain, what did it cost, and what do I do next."""

import math
import shlex
from collections.abc import Iterator
from itertools import islice

from onnx_amp.checks import Check, Status
from onnx_amp.formats.plan import Plan, Rule
from onnx_amp.graph.summary import Summary
from onnx_amp.metrics.catalog import DRIFT, TASK_METRICS, UNPADDED
from onnx_amp.metrics.result import Validation
from onnx_amp.options.choices import IO, Precision, Target
from onnx_amp.reports.engines import engines_of, first_manifest, least_speedup
from onnx_amp.reports.headline import SENTENCE_METRICS, check_detail, leading_figure
from onnx_amp.reports.model_sections import search_outcomes, weight_sizes
from onnx_amp.reports.report import Report
from onnx_amp.reports.runtime_sections import input_rows
from onnx_amp.reports.section import Block, ShellLine
from onnx_amp.text import counted, percent, size

_WORTH_EIGHT_BITS = 0.5  # Whole models gain 1.3 to 1.9 times, so with less there is little left to pay for the borders.
_WORTH_PACKING = 0.5  # The report points it out if less of the work than this reads packed weights.
_CONFIDENCE = 0.95
_FIGURES_SHOWN = 3
_DRIFT_METRICS = "drift", "unpadded-drift", "worst-part"
_CHANGED_ANSWERS = "clear-flips", "answers-changed", "strings-changed", "boxes-lost", "boxes-gained", "level-change"
# Each remedy is for the failed checks whose names hold its key. A check of accuracy has none here.
_REMEDIES = {
    "regression": "It is worse than the release given to --compare. Undo the change, or ship that release.",
    "-bit ": "Too little of the model was lowered. --verbose says why each node stayed as it was.",
    "speed-up": "The engine gains too little. Try a larger batch, or lower the pipeline's min_speedup.",
    "engine audit": "Convert the FP32 model with --target tensorrt, which guards its FP32 nodes, and build that.",
    "validity": "The file is not valid ONNX. Make it again from the FP32 model, with `onnx_amp convert`.",
    "samples": "Try other samples, on which the FP32 model gives ordinary answers.",
}


def gained(report: Report) -> Iterator[Block]:
    """Yields the savings in size, in arithmetic and in time."""
    source, model = report.files.get("source"), report.files.get("model")
    if source and source.size and model and model.size:
        change = f"{abs(1 - model.size / source.size):.0%} {'smaller' if model.size <= source.size else 'larger'}"
        yield f"The model is {change}: {size(model.size)}, from {size(source.size)}."
    if (summary := report.summary) and summary.macs:
        yield _arithmetic_shares(summary)
        yield from _shortfall(report, summary)
    if engines := engines_of(report):
        manifest = first_manifest(report)
        yield f"The {'engines are' if len(engines) > 1 else 'engine is'} for {manifest.target} ({manifest.runtime})."
    if timing := least_speedup(report):
        baseline = next(each for each in report.timings if each.case == timing.case)
        times = f"{timing.median_ms:.3f} ms a run, from {baseline.median_ms:.3f} for {baseline.model}"
        yield f"{timing.speedup:.2f}x the speed{' or more' if timing.case else ''}: {times} ({timing.runtime})."
    elif summary or engines:
        yield "Speed was not measured: `onnx_amp bench` does that, on a GPU."


def _arithmetic_shares(summary: Summary) -> str:
    kind = "16 bits" if summary.precision is Precision.FP32 else summary.precision.upper()
    if summary.eight_bit:
        wider = summary.low_macs - summary.eight_bit_macs
        rest = f", and {percent(wider / summary.macs)} in {kind}" if wider else ""
        return f"{percent(summary.eight_bit_share)} of the arithmetic is in {summary.eight_bit.upper()}{rest}."
    weights = f" The weights are {weight_sizes(summary)}." if summary.packed_macs else ""
    return f"{percent(summary.mac_share)} of the arithmetic is in {kind}.{weights}"


def _shortfall(report: Report, summary: Summary) -> Iterator[str]:
    """Yields what the search had to give up, and says so if that leaves little of what was asked for."""
    if report.search and not summary.low_macs:
        yield "The search had to keep every layer in FP32."
        return
    scheme = report.plan.scheme if report.plan else None
    if scheme and scheme.is_for_weights and (packed := summary.share_in(scheme)) < _WORTH_PACKING:
        share = f"Only {percent(packed)}" if packed else "None"
        yield f"{share} of the work reads {scheme.bits}-bit weights."
    yield from search_outcomes(report)
    if summary.fp32_accumulators:
        yield f"The model asks the GPU for an FP32 accumulator in {counted(summary.fp32_accumulators, 'layer')}."


def _prefer_fp16(report: Report) -> Iterator[str]:
    """Advises against a model that has too little in 8 bits to be faster for it."""
    summary, scheme = report.summary, report.plan.scheme if report.plan else None
    if not (summary and summary.low_macs and (summary.eight_bit or (scheme and not scheme.is_for_weights))):
        return
    if summary.eight_bit_share < _WORTH_EIGHT_BITS:
        kept = report.quantising and report.quantising.search.kept
        is_by_drift = bool(kept and report.validation and not report.validation.is_judged_by_task)
        hint = " Drift decided that; a --task with no --max-drift may allow more." if is_by_drift else ""
        yield f"With so little in 8 bits, FP16 is the better choice for speed: leave out --precision.{hint}"


def cost(report: Report) -> Iterator[Block]:
    """Yields what was lost in accuracy, beside the verdict's own figure, and what an engine needs."""
    if validation := report.validation:
        if not math.isfinite(validation.drift):
            yield "An output is broken, so its drift has no figure."
        elif any(output.drift is not None for output in validation.outputs):
            subject = "The worst output" if len(validation.outputs) > 1 else "The output"
            yield f"{subject} differs from FP32's by {percent(validation.drift)} of its size{_unpadded(validation)}."
            if (on_all := validation.drift_on_all or 0) > validation.drift:
                yield f"On all the samples, it differs by {percent(on_all)}."
        yield from islice(_other_figures(report, validation), _FIGURES_SHOWN)
        nearest = next((check for check in validation.checks if check.name == validation.nearest_check), None)
        if nearest and validation.is_judged_by_task and validation.passed:
            yield f"Nearest to its limit is {nearest.name}: {check_detail(nearest, report)}."
        # The error of 8 bits depends on the input far more than that of 16, so a rare input may well be the worst.
        if validation.items and report.summary and (report.summary.eight_bit or report.quantising):
            rarest = 1 - (1 - _CONFIDENCE) ** (1 / validation.items)
            yield f"So few samples could miss a fault that strikes up to {percent(rarest)} of inputs. More are safer."
    elif report.summary or engines_of(report):
        yield "The loss of accuracy is not known." if report.summary else "The engine's own error is not known yet."
    if report.command == "build" and report.engine:
        rows = [row for profile in report.engine.manifest.profiles for row in input_rows(profile)]
        shapes = [f"{name} {least}" if most == least else f"{name} {least} to {most}" for name, least, _, most in rows]
        if shapes:
            yield f"The engine takes only these shapes: {', '.join(shapes)}."


def _unpadded(validation: Validation) -> str:
    """Returns a clause with the drift of the real positions, where most of the drift lies in the padding."""
    drifts = [each.metrics.get(UNPADDED.name) or each.metrics.get(DRIFT.name) for each in validation.outputs]
    worst = max((each.value for each in drifts if each), default=math.inf)
    return f", or {percent(worst)} without the padding" if worst < validation.drift / 2 else ""


def _other_figures(report: Report, validation: Validation) -> Iterator[str]:
    """Yields the answers that changed and the figures that the user limited, unless the verdict or a check has them."""
    told = {leading_figure(validation).check_name, *(check.name for check in report.checks_that(Status.FAILED))}
    checks = {check.name: check for check in report.checks_that(Status.PASSED)}
    for metric, output, figure in validation.figures():
        if (name := f"{metric} of {output}") in told:
            continue
        is_of_the_task = bool(validation.task and validation.task.metrics.get(metric) is figure)
        if metric in _CHANGED_ANSWERS:
            if validation.is_judged_by_task and not is_of_the_task:
                continue  # The task counts answers in its own way.
            label = name if len(validation.outputs) > 1 and not is_of_the_task else metric
            yield f"{figure.text.capitalize()}." if label in SENTENCE_METRICS else f"{label}: {figure.text}."
        elif name in checks and metric not in TASK_METRICS and metric not in _DRIFT_METRICS:
            yield f"{name}: {check_detail(checks[name], report)}."


def next_steps(report: Report) -> Iterator[Block]:
    """Yields the next step. A run that was blocked has given it in its verdict."""
    paths = {role: shlex.quote(file.path) for role, file in report.files.items()}
    source = paths.get("source", "FP32_MODEL")
    validation = report.validation
    yield from _prefer_fp16(report)
    if failed := report.checks_that(Status.FAILED):
        for remedy in dict.fromkeys(_remedy_for(check, validation) for check in failed):
            yield from [remedy] if remedy else _accuracy_remedies(report, source)
    elif report.stop:
        return
    elif report.command == "build":
        yield "On a machine with a GPU, compare the engine with the FP32 model on a few real inputs:"
        yield ShellLine(f"onnx_amp validate {source} {paths.get('engine', 'ENGINE')} --data SAMPLES")
    elif validation is None or validation.weak_evidence:
        yield "Run it again with --data and a few real inputs, such as an .npz file of arrays by input name."
    elif report.command == "convert" and "model" not in paths:
        yield "This was a dry run. Give -o to write the model."
    elif report.command == "convert" and report.plan and report.plan.target.covers(Target.TENSORRT):
        plan = f" --plan {paths['plan']}" if "plan" in paths else ""
        yield "Build an engine, for the shapes of your samples:"
        yield ShellLine(f"onnx_amp build {paths['model']}{plan} --data SAMPLES")
    elif validation.emulated and report.command != "run":
        yield "Confirm it on a machine with a GPU:"
        yield ShellLine(f"onnx_amp validate {source} {paths.get('model', 'MODEL')} --data SAMPLES --require-gpu")
    elif validation.emulated:
        yield "Confirm it on a machine with a GPU: the same command there runs the engine itself."
    elif "package" in paths:
        yield "Serve the package:"
        yield ShellLine(f"tritonserver --model-repository={paths['package']}")
    else:
        yield "Run it with onnx_amp.load. `onnx_amp run --pipeline deploy` also times it and packages it for Triton."


def _remedy_for(failed: Check, validation: Validation | None) -> str | None:
    """Returns the fixed advice for a failed check, or None for a check of accuracy."""
    accuracy_checks = {check.name for check in validation.checks} - {"samples"} if validation else set()
    if failed.name in accuracy_checks:
        return None
    return next((remedy for key, remedy in _REMEDIES.items() if key in failed.name), None)


def _accuracy_remedies(report: Report, source: str) -> Iterator[Block]:
    """Yields what to try after a check of accuracy failed."""
    if any(search.timed_out for search in report.searches):
        yield "Give the search more time: raise --time-limit, or leave it out."
    elif report.command in ("validate", "diagnose"):
        yield "Let convert find what must stay FP32, or raise --max-drift if you can accept this error:"
        yield ShellLine(f"onnx_amp convert {source} -o OUT --data SAMPLES")
    else:
        if not report.search or (report.plan and _holds_nodes_low(report.plan)):
            yield "If --plan, --lower-ops, --lower-nodes or --io holds nodes in 16 bits, leave it out."
        yield "If you can accept this error, raise --max-drift, which the other limits follow, or loosen a --metric."
    if not report.diagnosis and not (report.validation and report.validation.steps):
        yield "For a single graph, --html FILE writes a page that shows where the error starts."


def _holds_nodes_low(plan: Plan) -> bool:
    """Returns whether the plan has 16-bit tensors that no search may move."""
    return plan.io is IO.LOW or any(each.is_low and each.rule is Rule.OVERRIDE for each in plan.nodes.values())
