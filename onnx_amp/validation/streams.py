"""The reference for a model that is fed its own state. The samples, in order, are the steps of one stream."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, tee
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp import progress
from onnx_amp.analysis.squashing import unsquashed_outputs
from onnx_amp.errors import InputError
from onnx_amp.execution.session import ObservedSession, Session
from onnx_amp.execution.stream import Stream
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.comparison import Comparison
from onnx_amp.metrics.pair import as_tensor
from onnx_amp.metrics.result import Validation
from onnx_amp.metrics.steps import DriftCurve
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Data, Sample, Samples
from onnx_amp.samples.sources import open_samples
from onnx_amp.samples.stored import read_back
from onnx_amp.samples.stress import resized
from onnx_amp.text import counted
from onnx_amp.validation.evidence import idle_branch_warnings
from onnx_amp.validation.reference import ReferenceOutputs, ReferenceSettings, Shortcuts

_FEWEST_WINDOWS, _LONGEST_WINDOW = 64, 32
_SHORT_STREAM = 64  # The evidence is thin with fewer steps than this.


class StreamOutputs(ReferenceOutputs[Stream]):
    """Compares the steps in windows, since one step's outputs are often too few to judge, and the steps are many."""

    has_separate_samples = False

    def __init__(
        self, driver: Stream, graphs: Mapping[str, ir.Model], samples: Samples, settings: ReferenceSettings
    ) -> None:
        if settings.task not in (None, TaskName.NONE):
            raise InputError(
                f"--task {settings.task} does not apply to a stream, whose outputs are judged by their drift. "
                "Leave out --task."
            )
        super().__init__(driver, graphs, samples, settings)
        self._window = min(max(len(samples) // _FEWEST_WINDOWS, 1), _LONGEST_WINDOW)
        self._unsquashed = unsquashed_outputs(graphs[driver.last])
        self._last_feeds: Arrays = {}

    @classmethod
    def open_samples(
        cls, driver: Stream, data: Data, preprocessor: Preprocessor | None, batch_size: int, limit: int | None
    ) -> Samples:
        """Opens the data with one step in each sample, which is fed as it is."""
        steps = replace(open_samples(data, driver.inputs, batch_size=1), tentative_batches=None)
        return steps if limit is None else steps.subset(range(len(steps))[:limit])

    def compare(self, session: Session, budget: Budget, indices: Sequence[int], shortcuts: Shortcuts) -> Validation:
        """Runs the stream from its start, and compares the windows that end among the `indices`."""
        steps, first, last = len(self.samples), min(indices), max(indices)
        comparison, curve = Comparison(budget, brief=shortcuts.brief, unsquashed=self._unsquashed), DriftCurve(steps)
        windows = self._windows(session, self._activity(session), last + 1)
        for index, (window, results) in enumerate(windows):
            if (end := min((index + 1) * self._window, steps) - 1) >= first:
                comparison.add(window, reference := read_back(self._outputs[index]), results)
                curve.add(end, reference, results)
        validation = comparison.finish(session.name, self.samples.subset(indices))
        validation.samples = validation.items = len(indices)
        validation.steps = curve.points()
        curve.judge(validation)
        return validation

    def _run_samples(self, session: ObservedSession) -> None:
        windows = self._windows(session, "Running the FP32 model", len(self.samples))
        self._outputs = [self._keep_outputs(results) for _, results in windows]

    def _run_again(self, session: Session, indices: Sequence[int]) -> None:
        steps = self.samples.subset(range(max(indices) + 1))
        deque(self.driver.steps(session, (sample.feeds for sample in steps)), maxlen=0)

    def on_every_route(self, index: int) -> Sequence[int]:
        return range(len(self.samples))

    def _stress_inputs(self, session: ObservedSession) -> Iterable[Iterable[Sample]]:
        """Returns a stream's only stress input: its last step, with its state, grown to the largest shapes."""
        return self._largest_shapes(self.driver.first).inputs(partial(resized, self._last_feeds), lambda: False)

    def _stress_comparison(self, budget: Budget) -> Comparison:
        return Comparison(budget, brief=True, unsquashed=self._unsquashed)

    def _add_notes_and_warnings(self, validation: Validation, indices: Sequence[int], *, brief: bool) -> None:
        steps = counted(len(self.samples), "step")
        validation.notes.append(f"The samples ran as one stream of {steps}, each model on its own state.")
        if len(self.samples) < _SHORT_STREAM:
            validation.warnings.append(f"The evidence is thin: a stream of {steps}. Errors may add up in a longer one.")
        validation.warnings += idle_branch_warnings(self._idle_branches)

    def _windows(self, session: Session, description: str, count: int) -> Iterator[tuple[Sample, Arrays]]:
        """Yields the windows that hold the first `count` steps."""
        samples, ahead = tee(self.samples)
        steps = zip(samples, self.driver.steps(session, (sample.feeds for sample in ahead)), strict=True)
        fed_back = dict(self.driver.links.pairs)
        for start in progress.track(range(0, count, self._window), description):
            outputs: dict[str, list[NDArray[Any]]] = {}
            labels = []
            for sample, (feeds, results) in islice(steps, self._window):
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
    """Returns the steps' outputs with a row for each step, or flat if their shapes differ."""
    if len({step.shape for step in steps}) > 1:
        return np.concatenate([step.ravel() for step in steps])
    return np.concatenate(steps) if steps[0].ndim > 1 and len(steps[0]) == 1 else np.stack(steps)
