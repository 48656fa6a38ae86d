"""Holds an exported graph to the framework's own outputs, on the example and on the user's samples."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp import progress
from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError
from onnx_amp.execution.session import Session
from onnx_amp.exporters.captured import (
    Captured,
    CapturedWhole,
    ExpectedGeneration,
    ExpectedRun,
    Feeds,
    Original,
    OriginalFailedError,
    OriginalGenerator,
)
from onnx_amp.exporters.result import ON_SAMPLES
from onnx_amp.exporters.whole_layout import input_fed_by
from onnx_amp.graph.dtypes import LOW_DTYPES
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.ops import RANDOM_OPS, op_of
from onnx_amp.graph.walk import all_nodes, all_values
from onnx_amp.options.scripts import working_folder_kept
from onnx_amp.options.shapes import spell_shape
from onnx_amp.rewrite.emulation import emulate
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Runner
from onnx_amp.samples.sample import Sample, Samples
from onnx_amp.text import counted, number, some
from onnx_amp.validation.evidence import count_items
from onnx_amp.validation.export_match import TOLERANCE, ExportMatcher, describe_difference, distances
from onnx_amp.validation.independence import batch_if_independent
from onnx_amp.validation.recording import step_feeds

_EXAMPLE_ADVICE = "Something in `forward` varies between runs, or is not captured by the exporter."
_SHAPE_ADVICE = (
    "The example's shape was frozen into the graph: look in `forward` for Python code that "
    "depends on a size, or keep the shapes fixed (--static)."
)
_SAMPLE_ADVICE = "The graph holds only for inputs like the example, or an operator was exported wrongly."
_GENERATOR_ADVICE = "The model cannot be exported whole: its code depends on a size, or on state outside its cache."


def check_export(traced: Captured) -> list[Check]:
    """Returns one passed check for each probe. A graph that computes something else is an InputError."""
    checks = []
    if traced.probes:
        with progress.task("Checking the export"), CpuRunner(traced.model) as runner:
            checks = [_check_probe(runner, probe, traced) for probe in traced.probes]
    dynamic = any(value.shape is None or value.shape.is_dynamic() for value in traced.model.graph.inputs)
    if len(checks) < 1 + dynamic:
        name = "export at a second shape" if checks else "export"
        checks.append(Check.not_run(name, "the framework accepted none of the shapes tried"))
    return checks


def _check_probe(runner: Runner, probe: ExpectedRun, traced: Captured) -> Check:
    assert traced.original is not None
    sample = Sample(_spell_shapes(probe.feeds), probe.feeds)
    advice = _EXAMPLE_ADVICE if probe is traced.probes[0] else _SHAPE_ADVICE
    with ExportMatcher(traced.model, runner, lambda: (Sample("", each.feeds) for each in traced.probes)) as matcher:
        _require_match(matcher, runner, traced.original, sample, probe.expected, "at", advice)
    return _passed_check(f"export at {sample.name}", matcher.worst, traced.exporter, runner.name, matcher.excused)


def check_samples(model: ir.Model, original: Original, samples: Samples, state: Sequence[str] = ()) -> Check:
    """Runs both models on every sample, a batch at a time. With `state`, the samples are the steps of a stream."""
    inputs = input_specs(model)
    if any(value.dtype in LOW_DTYPES for value in all_values(model.graph)):
        model = emulate(model)  # The framework rounds where the model's own code casts, and ONNX Runtime may not.

    def batches() -> Iterator[Sample]:
        steps = step_feeds(samples, model, state) if state else None
        for sample in samples:
            feeds = next(steps) if steps else sample.feeds
            yield replace(sample, feeds={spec.name: feeds[spec.name] for spec in inputs})

    is_random = any(op_of(node) in RANDOM_OPS for node in all_nodes(model.graph))
    items = 0
    with (
        CpuRunner(model) as runner,
        ExportMatcher(model, runner, batches) as matcher,
        progress.task("Checking the export on the samples", len(samples)) as advance,
    ):
        # From here on, `batches` gives the same batches that the verdict will use.
        samples = batch_if_independent(samples, None if is_random else runner.infer)
        for sample in batches():
            with _skip_refused_synthetic(samples, sample, original.name):
                with working_folder_kept():
                    expected = original.run(sample.feeds)
                _require_match(matcher, runner, original, sample, expected, "on", _SAMPLE_ADVICE)
                items += count_items(sample, inputs)
            advance(1)
    return _samples_check(items, matcher.worst, original.name, runner.name, matcher.excused)


def _require_match(
    matcher: ExportMatcher,
    runner: Runner,
    original: Original,
    sample: Sample,
    expected: Sequence[NDArray[Any]],
    preposition: str,
    advice: str,
) -> None:
    """Runs the graph on a sample, and raises an InputError with `advice` unless it gives the `expected` outputs."""
    try:
        outputs = runner.infer(sample.feeds)
    except InputError as error:
        why = _frozen_code_advice(original, sample.feeds) or advice
        raise InputError(f"The exported graph fails {preposition} {sample.name}. {why} {error}") from error
    if found := matcher.difference(sample, expected, outputs):
        raise InputError(
            f"The exported '{found.output}' differs from {original.name} {preposition} {found.item}, {found.how}. "
            f"{_frozen_code_advice(original, sample.feeds) or advice}"
        )


def _frozen_code_advice(original: Original, feeds: Feeds) -> str | None:
    """Names any Python code that takes another path on these feeds than it did in the trace."""
    if not (lines := original.frozen_lines(feeds)):
        return None
    first, *others = lines
    also = f" The same holds at {some([f'{line.file}:{line.number}' for line in others])}." if others else ""
    return (
        f"A tensor's value or size becomes a Python value at {first}, and what line {first.number} read on the example "
        f"is frozen in the graph.{also} Use tensor operations there, such as torch.where or torch.cond, or give an "
        "example that takes the same path as every real input."
    )


@contextmanager
def _skip_refused_synthetic(samples: Samples, sample: Sample, framework: str) -> Iterator[None]:
    """Skips a synthetic sample that the framework refuses, as it need not be valid. A real one is an error."""
    try:
        yield
    except OriginalFailedError as error:
        if not samples.weak:
            raise InputError(
                f"The model itself does not take {sample.name}, at {_spell_shapes(sample.feeds)}: "
                f"in {framework} it fails with {error} "
                "Give samples that it takes. For smaller batches, set a recipe's samples.batch_size."
            ) from error


def check_generations(whole: CapturedWhole) -> list[Check]:
    """Returns one passed check for each generation, in which the graphs run on their own cache."""
    graphs, checks = whole.models, []
    exporter = next(iter(whole.graphs.values())).exporter
    with progress.task("Checking the export"), _session(graphs) as session:
        for generation in whole.generations:
            worst = _generation_distance(graphs, session, generation, exporter, f"at {generation.sizes}")
            name = f"export over {counted(len(generation.turns), 'call')} at {generation.sizes}"
            checks.append(_passed_check(name, worst, exporter, session.name))
    return checks


def check_prompts(graphs: Mapping[str, ir.Model], original: OriginalGenerator, prompts: Samples) -> Check:
    """Checks a generation from each of the user's prompts, a batch at a time."""
    inputs, items, worst = input_specs(next(iter(graphs.values()))), 0, 0.0
    with _session(graphs) as session:
        for sample in progress.track(prompts, "Checking the export on the samples"):
            with _skip_refused_synthetic(prompts, sample, original.name):
                distance = _generation_distance(
                    graphs, session, original.generation(sample.feeds), original.name, f"on {sample.name}"
                )
                worst = max(worst, distance)
                items += count_items(sample, inputs)
        return _samples_check(items, worst, original.name, session.name)


def _session(graphs: Mapping[str, ir.Model]) -> Session:
    return Session({name: CpuRunner(model, label=name) for name, model in graphs.items()})


def _generation_distance(
    graphs: Mapping[str, ir.Model],
    session: Session,
    generation: ExpectedGeneration,
    framework: str,
    where: str,
) -> float:
    """Returns the largest distance of any call, which must be within the tolerance."""
    state, worst = dict(generation.start), 0.0
    for index, turn in enumerate(generation.turns, 1):
        at, known = f"in call {index}, {where}", state | turn.feeds
        try:
            outputs = session.run(turn.graph, {spec.name: known[spec.name] for spec in input_specs(graphs[turn.graph])})
        except InputError as error:
            raise InputError(f"The exported {turn.graph} fails {at}. {_GENERATOR_ADVICE} {error}") from error
        state |= {input_fed_by(name): array for name, array in outputs.items()}
        expected, actual = turn.expected, outputs[turn.output]
        if turn.compared is not None and expected.shape == actual.shape:
            expected, actual = expected[turn.compared], actual[turn.compared]
        distance = float(distances(expected, actual).relative().max())
        if distance > TOLERANCE:
            raise InputError(
                f"The exported '{turn.output}' of {turn.graph} differs from {framework} {at}, "
                f"{describe_difference(expected, actual, distance)}. {_GENERATOR_ADVICE}"
            )
        worst = max(worst, distance)
    return worst


def _spell_shapes(feeds: Feeds) -> str:
    return ", ".join(dict.fromkeys(spell_shape(array.shape) for array in feeds.values()))


def _samples_check(
    items: int, worst: float, framework: str, runtime: str, excused: Mapping[str, str] | None = None
) -> Check:
    if not items:
        return Check.not_run(f"{ON_SAMPLES}the samples", f"{framework} takes none of the synthetic inputs")
    return _passed_check(f"{ON_SAMPLES}{counted(items, 'sample')}", worst, framework, runtime, excused)


def _passed_check(
    name: str, worst: float, framework: str, runtime: str, excused: Mapping[str, str] | None = None
) -> Check:
    detail = f"relative L2 {number(worst)} from {framework}, limit {number(TOLERANCE)}, on {runtime}"
    detail += "".join(f"; '{output}' differs further, within its {why}" for output, why in (excused or {}).items())
    return Check(name=name, status=Status.PASSED, detail=detail, value=worst, limit=TOLERANCE)
