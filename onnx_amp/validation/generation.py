"""A generator's reference: FP32 runs free on each prompt, and a candidate is then given FP32's tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, count, islice, takewhile
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_preprocess import HubPreprocessor, has_tokenizer, hub_preprocessor
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.graph.folder import Folder
from onnx_amp.graph.interface import TensorSpec, input_specs
from onnx_amp.graph.links import CACHE_INPUTS
from onnx_amp.graph.load import load
from onnx_amp.graph.metadata import About
from onnx_amp.graph.prepare import prepare
from onnx_amp.metrics import Budget, Comparison, Validation
from onnx_amp.metrics.steps import Curve
from onnx_amp.metrics.tasks.generation import LOGITS, Generation
from onnx_amp.metrics.tasks.reading import TaskHints, item_names
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples import BATCH_SIZE, Data, Sample, Samples, open_samples
from onnx_amp.samples.repeats import without_repeats
from onnx_amp.samples.sample import Loader
from onnx_amp.samples.stored import recalled
from onnx_amp.samples.stress import Stress
from onnx_amp.text import counted
from onnx_amp.validation.evidence import Evidence
from onnx_amp.validation.generator import DECODER_PROMPT, Generator, Route, Step, Tokens, find_generator
from onnx_amp.validation.largest import Built, Largest
from onnx_amp.validation.rollout import Rollout, RolloutReference
from onnx_amp.validation.stress import LargestInput, Run, StressJudge, is_undefined, legal_inputs

_WINDOW = 8  # steps, whose logits are held at once
_STRESS_STEPS = 4
_OF_TEXTS = "cer", "strings-changed", "wer", "word-error"


def entry_inputs(folder: Folder) -> list[TensorSpec]:
    """Those that a sample feeds."""
    if generator := find_generator(folder):
        return generator.prompt_inputs
    if len(folder.graphs) > 1:
        raise InputError(
            f"The graphs in {folder.path} are no generator's, so there is no telling how to run them together. "
            "Convert each with samples of its own, or the folder with none."
        )
    return input_specs(load(next(iter(folder.graphs.values()))))


def open_prompts(
    folder: Folder,
    data: Data,
    *,
    preprocessor: Preprocessor | None = None,
    batch_size: int = BATCH_SIZE,
    limit: int | None = None,
) -> Samples:
    """By default, texts, sounds and images go through the folder's own tokenizer or processor."""
    generator, preprocessor = find_generator(folder), preprocessor or hub_preprocessor(HubFiles(folder.path))
    if generator and generator.encoder is None and isinstance(preprocessor, HubPreprocessor):
        preprocessor = preprocessor.as_chat()
    samples = open_samples(data, entry_inputs(folder), preprocessor=preprocessor, batch_size=batch_size, limit=limit)
    return replace(samples, untested=None) if generator else samples


def feeds_by_graph(folder: Folder, data: Data, max_new_tokens: int) -> dict[str, list[Arrays]]:
    """Feeds of every shape that each graph can meet on these samples, wherever a text ends."""
    samples, generator = replace(open_prompts(folder, data), is_subset=True), find_generator(folder)
    if generator is None:
        return {name: [sample.feeds for sample in samples] for name in folder.graphs}
    endless = replace(generator, settings={**generator.settings, "eos_token_id": None})
    graphs = {name: prepare(path).model for name, path in folder.graphs.items()}
    return GenerationReference(folder, endless, graphs, samples, max_new_tokens, Built(), calibrate=False).feeds


@dataclass
class _Answer:
    route: Route
    tokens: Tokens
    """[batch, steps]"""
    lengths: list[int]
    logits: list[dict[str, Any]]
    """Of each window of steps, on disk."""


class GenerationReference(RolloutReference):
    def __init__(
        self,
        folder: Folder,
        generator: Generator,
        graphs: Mapping[str, ir.Model],
        prompts: Samples,
        most: int,
        built: Built,
        *,
        calibrate: bool,
    ) -> None:
        self._folder, self._generator, self._most = folder, generator, most
        routes, prompts = generator.routes, without_repeats(prompts, generator.prompt_inputs)
        # A folder with two kinds of decoder has each prompt run by both.
        self._routes = [route for _ in prompts.loaders for route in routes]
        named = [partial(_by, load, route if routes[1:] else None) for load in prompts.loaders for route in routes]
        self.samples = replace(prompts, loaders=named)
        self._evidence = Evidence(generator.prompt_inputs)
        self._hard = Stress([replace(spec, has_default=False) for spec in generator.prompt_inputs])
        self._answers: list[_Answer] = []
        """Of the samples, then of the stress inputs."""
        self._is_speech = False
        super().__init__(graphs, built, label=str(folder.path), calibrate=calibrate)

    def _run_samples(self, rollout: Rollout) -> None:
        for index, sample in enumerate(progress.track(self.samples, "Generating with the FP32 model")):
            self._answers.append(self._generate(rollout, self._routes[index], sample, self._most))
            self._is_speech = any(feed.dtype.kind == "f" and feed.ndim < 4 for feed in sample.feeds.values())
            if self._routes[index] == self._routes[0]:
                outputs = recalled(self._answers[-1].logits[0])
                self._evidence.observe(sample, outputs)
                self._hard.observe(sample, outputs)
        self.sizes = [size for size in self._evidence.sizes for _ in self._generator.routes]

    def _run_stress(self, rollout: Rollout, largest: Mapping[str, Largest]) -> None:
        def take(sample: Sample) -> bool:
            answers = [self._generate(rollout, route, sample, _STRESS_STEPS) for route in self._generator.routes]
            if is_legal := not any(is_undefined(recalled(kept)[LOGITS]) for each in answers for kept in each.logits):
                self._answers += answers
            return is_legal

        if not self.samples.is_subset:
            inputs = chain(self._hard.inputs(), self._at_largest_shapes(largest))
            self.stress, self._uncovered = legal_inputs(inputs, take)

    def _at_largest_shapes(self, largest: Mapping[str, Largest]) -> Iterator[Iterator[Sample]]:
        """Yields the encoder's largest input, and a text that is as long as the decoder's engines take.

        A decoder keeps the rows of a batch apart, or it could not generate for them, so one row will do.
        """
        encoder = self._generator.encoder
        if encoder:
            yield from largest[encoder].inputs(self._hard.at, lambda: True)
        decoders = [each for name, each in largest.items() if name != encoder]
        length = max(each.longest(_grows_with_the_text) for each in decoders)
        if length > (seen := max(each.longest_seen(_grows_with_the_text) for each in decoders)):
            lengths = takewhile(lambda each: each > seen, (length >> halvings for halvings in count()))
            yield (LargestInput(f"a text of {each} tokens, the longest", self._long_text(each)) for each in lengths)

    def _long_text(self, length: int) -> Arrays:
        """Returns a prompt whose last step reaches that length. The decoder gets all the tokens before in one run."""
        start = max(length - _STRESS_STEPS - len(self._generator.fixed_tokens()), 1)
        if self._generator.encoder is None:
            return self._hard.at({spec.name: [1, start] for spec in self._generator.prompt_inputs})
        prompt = self._hard.at({})
        texts = [each.tokens[row, :end] for each in self._answers for row, end in enumerate(each.lengths)]
        rows = len(prompt[self._generator.prompt_inputs[0].name])
        return prompt | {DECODER_PROMPT: np.tile(np.resize(np.concatenate(texts), start - 1), (rows, 1))}

    def _generate(self, rollout: Rollout, route: Route, sample: Sample, most: int) -> _Answer:
        tokens, running, logits = [], [], []
        for window in _windows(self._generator.steps(rollout, route, sample.feeds, most)):
            tokens += [step.tokens for step in window]
            running += [step.is_running for step in window]
            logits.append(self._spool.keep_results({LOGITS: np.stack([step.logits for step in window], 1)}))
        return _Answer(route, np.stack(tokens, 1), np.sum(running, 0).tolist(), logits)

    def _compare(
        self, rollout: Rollout, budget: Budget, indices: Sequence[int] | None, stress: Sequence[str] | None, brief: bool
    ) -> Validation:
        indices = range(len(self.samples)) if indices is None else indices
        samples, routes = self.samples.subset(indices), len(self._generator.routes)
        validation = Validation(runtime=rollout.name, data=samples.description, samples=0)
        if indices:
            task, curve = self._task(brief), Curve(self._most)
            comparison = Comparison(
                budget, [task], brief=brief, is_varied=self._evidence.variety.is_varied, unsquashed=[LOGITS]
            )
            for index in progress.track(indices, f"Validating ({rollout.name})"):
                sample = self.samples.loaders[index]()
                self._force(rollout, sample, self._answers[index], comparison.add, None if brief else curve)
                if not brief or any(limit.metric.name in _OF_TEXTS for limit in budget.limits):
                    self._run_free(rollout, sample, self._answers[index], task)
            validation = comparison.finish(rollout.name, samples)
            validation.samples, validation.steps = len(indices), curve.points()

        def run(sample: Sample) -> list[Run]:
            runs: list[Run] = []
            place = [each.name for each in self.stress].index(sample.name)
            for answer in self._answers[len(self.samples) + place * routes :][:routes]:
                self._force(rollout, sample, answer, lambda *each: runs.append(Run(*each)), None)
            return runs

        def compare(budget: Budget) -> Comparison:
            return Comparison(budget, [self._task(True)], brief=True, unsquashed=[LOGITS])

        hard = [each for each in self.stress if stress is None or each.name in stress]
        StressJudge(budget, compare, rollout.overflow).judge(validation, hard, run)
        validation.items = sum(self._evidence.items[index] for index in {index // routes for index in indices})
        validation.warnings[:0] = self._evidence.warnings(())
        return validation

    def _force(
        self,
        rollout: Rollout,
        sample: Sample,
        answer: _Answer,
        add: Callable[[Sample, Arrays, Arrays], None],
        curve: Curve | None,
    ) -> None:
        steps = self._generator.steps(rollout, answer.route, sample.feeds, answer.tokens.shape[1], answer.tokens)
        names = item_names(sample, len(answer.tokens))
        for start, kept, window in zip(
            range(0, self._most + _WINDOW, _WINDOW), answer.logits, _windows(steps), strict=False
        ):
            ours, theirs = recalled(kept)[LOGITS], np.stack([step.logits for step in window], 1)
            for row, name in enumerate(names):
                if (left := answer.lengths[row] - start) > 0:
                    rows = slice(row, row + 1), slice(left)
                    steps_of_one = Sample(
                        name, {"tokens": answer.tokens[row : row + 1, start:][:, : min(left, _WINDOW)]}
                    )
                    add(steps_of_one, {LOGITS: ours[rows]}, {LOGITS: theirs[rows]})
            if curve:
                for offset, (logits, _, is_running) in enumerate(window):
                    curve.add(start + offset, {LOGITS: ours[is_running, offset]}, {LOGITS: logits[is_running]})

    def _run_free(self, rollout: Rollout, sample: Sample, ours: _Answer, task: Generation) -> None:
        names = item_names(sample, len(ours.tokens))
        texts = [ours.tokens[row, :length].tolist() for row, length in enumerate(ours.lengths)]
        theirs = texts
        if any(map(task.has_flipped, names)):
            theirs = [[] for _ in texts]
            for step in self._generator.steps(rollout, ours.route, sample.feeds, self._most):
                for row in np.flatnonzero(step.is_running).tolist():
                    theirs[row].append(int(step.tokens[row]))
        for row, name in enumerate(names):
            task.add_texts(sample, row, name, texts[row], theirs[row])

    def _task(self, brief: bool) -> Generation:
        how = f"greedy decoding of up to {counted(self._most, 'token')}, judged with FP32's tokens at each step"
        hints = TaskHints(About(), [LOGITS], None, told="as the folder's graphs show")
        return Generation(hints, self._spell, how, is_speech=self._is_speech, brief=brief)

    def _spell(self, tokens: Sequence[int]) -> str:
        """By number, where there is no tokenizer."""
        if self._tokenizer:
            with suppress(InputError, UnavailableError):
                return self._tokenizer.spell(tokens)
        return " ".join(map(str, tokens))

    @cached_property
    def _tokenizer(self) -> HubPreprocessor | None:
        files = HubFiles(self._folder.path)
        return HubPreprocessor(files, "text") if has_tokenizer(files) else None


def _grows_with_the_text(name: str) -> bool:
    return name == "input_ids" or (name.startswith(CACHE_INPUTS) and ".encoder." not in name)


def _by(load: Loader, route: Route | None) -> Sample:
    """Named for the decoder that runs it."""
    sample = load()
    if route is None:
        return sample
    items = tuple(f"{item} ({route.later})" for item in sample.items)
    return replace(sample, name=f"{sample.name} ({route.later})", items=items)


def _windows(steps: Iterator[Step]) -> Iterator[list[Step]]:
    return iter(lambda: list(islice(steps, _WINDOW)), [])
