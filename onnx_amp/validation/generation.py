"""A generator's reference: FP32 runs free on each prompt, and a candidate is then given FP32's tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain, count, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp import progress
from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.execution.generator import DECODER_PROMPT, DecodingStep, Generator, Route, Tokens, grows_with_the_text
from onnx_amp.execution.session import ObservedSession, Session
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_preprocess import HubPreprocessor, has_tokenizer
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.graph.links import LOGITS
from onnx_amp.graph.metadata import About
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.comparison import Comparison
from onnx_amp.metrics.result import Validation
from onnx_amp.metrics.steps import DriftCurve
from onnx_amp.metrics.tasks.generation import Generation
from onnx_amp.metrics.tasks.reading import TaskHints, item_names
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.repeats import without_repeats
from onnx_amp.samples.sample import Data, Loader, Sample, Samples
from onnx_amp.samples.stored import read_back
from onnx_amp.samples.stress import StressMaker
from onnx_amp.text import counted
from onnx_amp.validation.evidence import Evidence
from onnx_amp.validation.largest import LargestShapes
from onnx_amp.validation.reference import ReferenceOutputs, ReferenceSettings, Shortcuts, own_preprocessor
from onnx_amp.validation.stress import LargestInput, PairedRun, is_undefined

_WINDOW = 8  # The logits of this many steps are in memory at once.
_STRESS_STEPS = 4
_TASKS = None, TaskName.SPEECH, TaskName.TEXT_GENERATION
_TEXT_METRICS = "cer", "strings-changed", "wer", "word-error"


@dataclass
class _Generated:
    """What the FP32 model generated from one prompt."""

    route: Route
    tokens: Tokens
    """The tokens, as [batch, steps]."""
    lengths: list[int]
    """The number of tokens in each row, up to its end."""
    logits: list[dict[str, Any]]
    """The logits of each window of steps, which are kept on disk."""


class GenerationOutputs(ReferenceOutputs[Generator]):
    """Has a sample for each prompt on each route through the decoders, and compares the logits of every step."""

    def __init__(
        self, driver: Generator, graphs: Mapping[str, ir.Model], samples: Samples, settings: ReferenceSettings
    ) -> None:
        if settings.task not in _TASKS:
            raise InputError(
                f"--task {settings.task}: {driver.model.label} holds a generator, which is judged by its tokens. "
                "Leave out --task."
            )
        routes, prompts = driver.routes, without_repeats(samples, driver.inputs)
        # A folder with two kinds of decoder has each prompt run by both.
        self._routes = [route for _ in prompts.loaders for route in routes]
        named = [
            partial(_load_for_route, load, route if len(routes) > 1 else None)
            for load in prompts.loaders
            for route in routes
        ]
        super().__init__(driver, graphs, replace(prompts, loaders=named), settings)
        self._max_new_tokens = settings.max_new_tokens
        self._full_length_feeds = cache(partial(self.feeds_to_build_for, driver, prompts, self._max_new_tokens))
        self._evidence = Evidence(driver.inputs)
        self._stress_maker = StressMaker([replace(spec, has_default=False) for spec in driver.inputs])
        self._texts: list[_Generated] = []
        self._is_speech = False

    @classmethod
    def open_samples(
        cls, driver: Generator, data: Data, preprocessor: Preprocessor | None, batch_size: int, limit: int | None
    ) -> Samples:
        preprocessor = prompt_preprocessor(driver, preprocessor)
        return replace(super().open_samples(driver, data, preprocessor, batch_size, limit), tentative_batches=None)

    @classmethod
    def feeds_to_build_for(
        cls, driver: Generator, samples: Samples, max_new_tokens: int
    ) -> Mapping[str, Iterable[Arrays]]:
        """Returns the feeds of generations that never end early, since a real text may end anywhere."""
        endless = copy(driver)
        endless.settings = {**driver.settings, "eos_token_id": None}
        graphs = {name: prepared.model for name, prepared in driver.model.prepared.items()}
        settings = ReferenceSettings(max_new_tokens=max_new_tokens)
        return cls(endless, graphs, replace(samples, is_subset=True), settings).record().feeds

    def _feeds_of(self, graph: str, indices: Sequence[int], stress: Sequence[Sample]) -> Iterable[Arrays]:
        """Yields the feeds of texts of full length, since a candidate may write on where FP32 has ended.

        They are found lazily, so only a runtime that reads them pays for that.
        """
        yield from self._full_length_feeds()[graph]

    def _run_samples(self, session: ObservedSession) -> None:
        for index, sample in enumerate(progress.track(self.samples, "Generating with the FP32 model")):
            self._texts.append(self._generate(session, self._routes[index], sample, self._max_new_tokens))
            self._is_speech = any(feed.dtype.kind == "f" and feed.ndim < 4 for feed in sample.feeds.values())
            if self._routes[index] == self._routes[0]:
                outputs = read_back(self._texts[-1].logits[0])
                self._evidence.observe(sample, outputs)
                self._stress_maker.observe(sample, outputs)
        self.items = [count for count in self._evidence.items for _ in self.driver.routes]
        self.sizes = [size for size in self._evidence.sizes for _ in self.driver.routes]

    def _stress_inputs(self, session: ObservedSession) -> Iterator[Iterable[Sample]]:
        if not self.samples.is_subset:
            largest = {name: self._largest_shapes(name) for name in self.graphs}
            yield from self._stress_maker.inputs()
            yield from self._at_largest_shapes(largest)

    def on_every_route(self, index: int) -> Sequence[int]:
        routes = len(self.driver.routes)
        return range(index - index % routes, index - index % routes + routes)

    def _record_stress(self, session: Session, sample: Sample) -> list[_Generated] | None:
        texts = [self._generate(session, route, sample, _STRESS_STEPS) for route in self.driver.routes]
        is_legal = not any(is_undefined(read_back(kept)[LOGITS]) for each in texts for kept in each.logits)
        return texts if is_legal else None

    def _replay_stress(self, session: Session, sample: Sample, recorded: list[_Generated]) -> list[PairedRun]:
        return [
            run
            for text in recorded
            for run in self._pair_with_fp32(sample, text, self._teacher_forced(session, sample, text))
        ]

    def _stress_comparison(self, budget: Budget) -> Comparison:
        return Comparison(budget, [self._task(brief=True)], brief=True, unsquashed=[LOGITS])

    def _at_largest_shapes(self, largest: Mapping[str, LargestShapes]) -> Iterator[Iterator[Sample]]:
        """Yields the encoder's largest input, and a text that is as long as the decoder's engines take.

        A decoder keeps the rows of a batch apart, or it could not generate for them, so one row will do.
        """
        encoder = self.driver.encoder
        if encoder:
            yield from largest[encoder].inputs(self._stress_maker.ordinary_input, lambda: True)
        decoders = [each for name, each in largest.items() if name != encoder]
        length = max(each.longest(grows_with_the_text) for each in decoders)
        if length > (seen := max(each.longest_seen(grows_with_the_text) for each in decoders)):
            lengths = takewhile(lambda each: each > seen, (length >> halvings for halvings in count()))
            yield (LargestInput(f"a text of {each} tokens, the longest", self._long_text(each)) for each in lengths)

    def _long_text(self, length: int) -> Arrays:
        """Returns a prompt whose last step reaches that length. The decoder gets all the tokens before in one run."""
        start = max(length - _STRESS_STEPS - len(self.driver.fixed_tokens()), 1)
        if self.driver.encoder is None:
            return self._stress_maker.ordinary_input({spec.name: [1, start] for spec in self.driver.inputs})
        prompt = self._stress_maker.ordinary_input({})
        generated = chain(self._texts, *self._stress_outputs)
        texts = [each.tokens[row, :end] for each in generated for row, end in enumerate(each.lengths)]
        rows = len(prompt[self.driver.inputs[0].name])
        return prompt | {DECODER_PROMPT: np.tile(np.resize(np.concatenate(texts), start - 1), (rows, 1))}

    def _generate(self, session: Session, route: Route, sample: Sample, max_new_tokens: int) -> _Generated:
        tokens, running, logits = [], [], []
        for window in _windows(self.driver.steps(session, route, sample.feeds, max_new_tokens)):
            tokens += [step.tokens for step in window]
            running += [step.is_running for step in window]
            logits.append(self._spool.keep_results({LOGITS: np.stack([step.logits for step in window], 1)}))
        return _Generated(route, np.stack(tokens, 1), np.sum(running, 0).tolist(), logits)

    def compare(self, session: Session, budget: Budget, indices: Sequence[int], shortcuts: Shortcuts) -> Validation:
        brief, known = shortcuts.brief, shortcuts.known
        task, curve = self._task(brief=brief), DriftCurve(self._max_new_tokens)
        is_varied = self._evidence.variety.is_varied
        comparison = Comparison(budget, [task], brief=brief, is_varied=is_varied, unsquashed=[LOGITS])
        for index in progress.track(indices, self._activity(session)):
            sample, text = self.samples.loaders[index](), self._texts[index]
            kept = known.by_sample.setdefault(index, {}) if known else {}
            windows = self._teacher_forced(session, sample, text)
            if known:
                kept["forced"] = kept.get("forced") or list(map(known.spool.keep, windows))
                windows = (each[...] for each in kept["forced"])
            for run in self._pair_with_fp32(sample, text, windows, None if brief else curve):
                comparison.add(*run)
            if not brief or any(limit.metric.name in _TEXT_METRICS for limit in budget.limits):
                self._run_free(session, sample, text, task, kept)
        validation = comparison.finish(session.name, self.samples.subset(indices))
        validation.samples, validation.steps = len(indices), curve.points()
        return validation

    def _add_notes_and_warnings(self, validation: Validation, indices: Sequence[int], *, brief: bool) -> None:
        prompts = {index // len(self.driver.routes) for index in indices}
        validation.items = sum(self._evidence.items[index] for index in prompts)
        validation.warnings[:0] = self._evidence.warnings(())

    def _teacher_forced(self, session: Session, sample: Sample, text: _Generated) -> Iterator[NDArray[Any]]:
        """Gives the candidate FP32's tokens, and yields its logits a window of steps at a time."""
        steps = self.driver.steps(session, text.route, sample.feeds, text.tokens.shape[1], text.tokens)
        return (np.stack([step.logits for step in window], 1) for window in _windows(steps))

    def _pair_with_fp32(
        self, sample: Sample, text: _Generated, windows: Iterable[NDArray[Any]], curve: DriftCurve | None = None
    ) -> Iterator[PairedRun]:
        """Yields both models' logits for each row and window."""
        names = item_names(sample, len(text.tokens))
        for start, kept, candidate in zip(count(0, _WINDOW), text.logits, windows, strict=False):
            reference = read_back(kept)[LOGITS]
            for row, name in enumerate(names):
                if (left := text.lengths[row] - start) > 0:
                    rows = slice(row, row + 1), slice(left)
                    tokens = text.tokens[row : row + 1, start:][:, : min(left, _WINDOW)]
                    yield PairedRun(
                        Sample(name, {"tokens": tokens}), {LOGITS: reference[rows]}, {LOGITS: candidate[rows]}
                    )
            if curve:
                for offset in range(candidate.shape[1]):
                    running = np.greater(text.lengths, start + offset), offset
                    curve.add(start + offset, {LOGITS: reference[running]}, {LOGITS: candidate[running]})

    def _run_free(
        self, session: Session, sample: Sample, text: _Generated, task: Generation, kept: dict[str, Any]
    ) -> None:
        """Gives the task both models' texts, with the candidate choosing its own tokens. `kept` caches them."""
        names = item_names(sample, len(text.tokens))
        reference = candidate = [text.tokens[row, :length].tolist() for row, length in enumerate(text.lengths)]
        if any(map(task.has_flipped, names)):  # With no flip, the candidate would write the same text.
            kept["free"] = kept.get("free") or self.driver.texts(
                session, text.route, sample.feeds, self._max_new_tokens
            )
            candidate = kept["free"]
        for row, name in enumerate(names):
            task.add_texts(sample, row, name, reference[row], candidate[row])

    def _task(self, *, brief: bool) -> Generation:
        how = (
            f"greedy decoding of up to {counted(self._max_new_tokens, 'token')}, judged with FP32's tokens at each step"
        )
        hints = TaskHints(About(), [LOGITS], None, told="as the folder's graphs show")
        return Generation(hints, self._spell, how, is_speech=self._is_speech, brief=brief)

    def _spell(self, tokens: Sequence[int]) -> str:
        """Returns the text, or the tokens' numbers where there is no tokenizer."""
        if self._tokenizer:
            with suppress(InputError, UnavailableError):
                return self._tokenizer.spell(tokens)
        return " ".join(map(str, tokens))

    @cached_property
    def _tokenizer(self) -> HubPreprocessor | None:
        return tokenizer_of(self.driver)


def prompt_preprocessor(driver: Generator, given: Preprocessor | None = None) -> Preprocessor | None:
    """Returns what makes a prompt of a text or a sound. A model with no encoder takes a text as a user's turn."""
    preprocessor = given or own_preprocessor(driver)
    is_chat = driver.encoder is None
    return preprocessor.as_chat() if is_chat and isinstance(preprocessor, HubPreprocessor) else preprocessor


def tokenizer_of(driver: Generator) -> HubPreprocessor | None:
    files = HubFiles(Path(driver.model.label))
    return HubPreprocessor(files, "text") if has_tokenizer(files) else None


def _load_for_route(load: Loader, route: Route | None) -> Sample:
    """Returns the sample, named for the decoder that runs it if a `route` is given."""
    sample = load()
    if route is None:
        return sample
    items = tuple(f"{item} ({route.later})" for item in sample.items)
    return replace(sample, name=f"{sample.name} ({route.later})", items=items)


def _windows(steps: Iterator[DecodingStep]) -> Iterator[list[DecodingStep]]:
    return iter(lambda: list(islice(steps, _WINDOW)), [])
