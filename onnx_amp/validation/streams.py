"""A model that is fed its own state: the samples, in order, are the steps of one stream."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp import progress
from onnx_amp.analysis.squashing import unsquashed_outputs
from onnx_amp.errors import InputError
from onnx_amp.graph.interface import TensorSpec, input_specs, output_specs
from onnx_amp.graph.links import Links, state_links
from onnx_amp.metrics import Budget, Comparison, Validation
from onnx_amp.metrics.pair import as_tensor
from onnx_amp.metrics.steps import Curve
from onnx_amp.rewrite.widen import widened_copy
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples import Data, Sample, Samples, open_samples
from onnx_amp.samples.batches import is_batched
from onnx_amp.samples.stored import recalled
from onnx_amp.samples.stress import resized
from onnx_amp.text import counted
from onnx_amp.validation.evidence import untried
from onnx_amp.validation.largest import Built, Largest
from onnx_amp.validation.rollout import Rollout, RolloutReference
from onnx_amp.validation.stress import Run, StressJudge, is_undefined, legal_inputs

_FEWEST_WINDOWS, _LONGEST_WINDOW = 64, 32
_SHORT_STREAM = 64  # steps


def open_stream(data: Data, model: ir.Model, state: Sequence[str]) -> Samples:
    """One sample a step. The first may hold the state to start from."""
    taken = {name for _, name in _links(model, state).pairs}
    specs = [replace(spec, shape=None, has_default=True) if spec.name in taken else spec for spec in input_specs(model)]
    return replace(open_samples(data, specs, batch_size=1), untested=None)


def step_feeds(samples: Samples, model: ir.Model, state: Sequence[str]) -> Iterator[Arrays]:
    """Each step's, with the FP32 model's state."""
    with CpuRunner(widened_copy(model)) as runner:
        yield from (feeds for _, feeds, _ in _steps(Rollout({"": runner}), samples, model, _links(model, state)))


def _links(model: ir.Model, state: Sequence[str]) -> Links:
    return state_links(state, output_specs(model), input_specs(model))


def _steps(
    rollout: Rollout, samples: Samples, model: ir.Model, links: Links
) -> Iterator[tuple[Sample, Arrays, Arrays]]:
    """Each sample, what was fed for it, and the results."""
    state: Arrays | None = None
    for sample in samples:
        feeds = sample.feeds | (_first_state(sample, input_specs(model), links) if state is None else state)
        results = rollout.run(rollout.graphs[0], feeds)
        if missing := [output for output, _ in links.pairs if output not in results]:
            raise InputError(f"The candidate has no output '{missing[0]}' to feed back.")
        state = {name: results[output] for output, name in links.pairs}
        yield sample, feeds, results


def _first_state(sample: Sample, inputs: Sequence[TensorSpec], links: Links) -> Arrays:
    """As the sample gives it, or else zeros."""
    specs, taken = {spec.name: spec for spec in inputs}, {name for _, name in links.pairs}
    fed = {specs[name]: np.shape(feed) for name, feed in sample.feeds.items() if name not in taken}
    sizes = {
        dim: size for spec, shape in fed.items() for dim, size in zip(spec.shape or (), shape, strict=False) if dim
    }
    batch = next((shape[0] for spec, shape in fed.items() if len(shape) > 1 and is_batched(spec)), 1)
    state = {}
    for spec in (specs[name] for name in taken):
        if (given := sample.feeds.get(spec.name)) is not None:
            is_stacked = spec.shape is not None and np.ndim(given) == len(spec.shape) + 1
            state[spec.name] = given[0] if is_stacked else given
        elif spec.shape is None or not spec.is_tensor:
            raise InputError(
                f"The model does not declare the shape of '{spec.name}', so the first sample must hold it."
            )
        elif not spec.has_default:
            state[spec.name] = np.zeros(_empty_shape(spec, sizes, batch), spec.dtype)
    return state


def _empty_shape(spec: TensorSpec, sizes: dict[Any, int], batch: int) -> list[int]:
    """An axis that no other input has is the batch, if it is named so or not at all. Along any other, a cache grows."""
    shape, has_batch = [], any(isinstance(dim, str) and dim in sizes for dim in spec.shape or ())
    for dim in spec.shape or ():
        if isinstance(dim, int) or dim in sizes:
            shape.append(dim if isinstance(dim, int) else sizes[dim])
        elif is_batched(replace(spec, shape=(dim,))) and not has_batch:
            shape.append(batch)
            has_batch = True
        else:
            shape.append(0)
    return shape


class StreamReference(RolloutReference):
    """Steps are compared in windows, since one step's outputs are often too few to judge, and the steps are many."""

    has_separate_samples = False

    def __init__(
        self,
        graph: str,
        model: ir.Model,
        samples: Samples,
        state: Sequence[str],
        built: Built,
        *,
        label: str,
        calibrate: bool,
    ) -> None:
        self.samples, self._model, self._links = samples, model, _links(model, state)
        self._window = min(max(len(samples) // _FEWEST_WINDOWS, 1), _LONGEST_WINDOW)
        self._unsquashed = unsquashed_outputs(model)
        self._answers: list[dict[str, Any]] = []
        self._last_feeds: Arrays = {}
        self._stress_answers: dict[str, dict[str, Any]] = {}
        super().__init__({graph: model}, built, label=label, calibrate=calibrate)

    def _run_samples(self, rollout: Rollout) -> None:
        self._answers = [
            self._spool.keep_results(results) for _, results in self._windows(rollout, "Running the FP32 model")
        ]

    def _run_stress(self, rollout: Rollout, largest: Mapping[str, Largest]) -> None:
        """A stream's only stress input is its last step, with its state, grown to the largest shapes."""
        [graph] = rollout.graphs

        def take(sample: Sample) -> bool:
            results = rollout.run(graph, sample.feeds)
            if is_legal := not any(map(is_undefined, results.values())):
                self._stress_answers[sample.name] = self._spool.keep_results(results)
            return is_legal

        self.stress, self._uncovered = legal_inputs(
            largest[graph].inputs(partial(resized, self._last_feeds), lambda: False), take
        )

    def _compare(
        self, rollout: Rollout, budget: Budget, indices: Sequence[int] | None, stress: Sequence[str] | None, brief: bool
    ) -> Validation:
        steps = len(self.samples)
        comparison, curve = Comparison(budget, brief=brief, unsquashed=self._unsquashed), Curve(steps)
        for index, (window, results) in enumerate(self._windows(rollout, f"Validating ({rollout.name})")):
            comparison.add(window, answers := recalled(self._answers[index]), results)
            curve.add(min((index + 1) * self._window, steps) - 1, answers, results)
        validation = comparison.finish(rollout.name, self.samples)
        validation.samples = validation.items = steps
        validation.steps = curve.points()
        curve.judge(validation)

        def run(sample: Sample) -> list[Run]:
            return [
                Run(sample, recalled(self._stress_answers[sample.name]), rollout.run(rollout.graphs[0], sample.feeds))
            ]

        hard = [each for each in self.stress if stress is None or each.name in stress]
        make = partial(Comparison, brief=True, unsquashed=self._unsquashed)
        StressJudge(budget, make, rollout.overflow).judge(validation, hard, run)
        validation.notes.append(
            f"The samples ran as one stream of {counted(steps, 'step')}, each model on its own state."
        )
        if steps < _SHORT_STREAM:
            validation.warnings.append(
                f"The evidence is thin: a stream of {counted(steps, 'step')}. Errors may add up in a longer one."
            )
        validation.warnings += untried(self._idle_branches)
        return validation

    def _windows(self, rollout: Rollout, description: str) -> Iterator[tuple[Sample, Arrays]]:
        steps, count = _steps(rollout, self.samples, self._model, self._links), len(self.samples)
        fed_back = dict(self._links.pairs)
        for start in progress.track(range(0, count, self._window), description):
            outputs: dict[str, list[NDArray[Any]]] = {}
            labels = []
            for sample, feeds, results in islice(steps, self._window):
                labels.append(sample.labels)
                self._last_feeds = feeds
                for name, result in results.items():
                    # A cache holds all its earlier steps, so only the last one is kept.
                    if name in fed_back and np.shape(result) != np.shape(feeds.get(fed_back[name], result)):
                        outputs[name] = []
                    outputs.setdefault(name, []).append(as_tensor(result, Sample("", {}))[0])
            name = f"step {start + 1}" if len(labels) == 1 else f"steps {start + 1} to {start + len(labels)}"
            known = [np.ravel(each) for each in labels if each is not None]
            each_step = tuple(f"step {start + 1 + offset}" for offset in range(len(labels)))
            window = Sample(name, {}, np.concatenate(known) if len(known) == len(labels) else None, each_step)
            yield window, {name: _joined(arrays) for name, arrays in outputs.items()}


def _joined(steps: list[NDArray[Any]]) -> NDArray[Any]:
    """A row for each step."""
    if len({step.shape for step in steps}) > 1:
        return np.concatenate([step.ravel() for step in steps])
    return np.concatenate(steps) if steps[0].ndim > 1 and len(steps[0]) == 1 else np.stack(steps)
