"""Breaks each conversion on purpose, and counts what the verdict catches: `python -m benchmarks.mutations`.

It reads what `make zoo` left under build/, and exits 1 if a fault gets through or a correct conversion fails.
Both models run once, on the emulator. Each fault is then put into the first output of the converted model.
With `--precision int8` it converts the models itself, and only a fault that changes an answer has to be caught.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import onnx_amp
from onnx_amp.execution.drivers import load_driver
from onnx_amp.execution.session import Session
from onnx_amp.formats.scheme import SCHEMES
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.model import LONE
from onnx_amp.graph.prepare import prepare
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.kinds import kind_of
from onnx_amp.metrics.result import Kind
from onnx_amp.operations.recipe import find_recipe, recipe_paths
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.rewrite.emulation import emulate
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.samples.sample import Samples
from onnx_amp.validation.recording import record_reference
from onnx_amp.validation.reference import ReferenceSettings, Shortcuts

GATES = "onnx_amp", "Relative L2 alone", "Polygraphy's default"
Batches = list[np.ndarray]
"""One output, batch by batch: [items, channels] or [items, positions, channels]."""


def _channels(batches: Batches) -> tuple[int, int]:
    """Two, drawn blindly."""
    first, second = np.random.default_rng(0).choice(batches[0].shape[-1], 2, replace=False)
    return int(first), int(second)


def _first_vectors(batches: Batches) -> np.ndarray:
    """Each item's, at a position that is never padding."""
    return np.concatenate([batch if batch.ndim == 2 else batch[:, 1] for batch in batches])


def negate_the_head(batches: Batches) -> None:
    for batch in batches:
        batch *= -1


def scale_by_three_percent(batches: Batches) -> None:
    for batch in batches:
        batch *= 1.03


def zero_a_channel(batches: Batches) -> None:
    for batch in batches:
        batch[..., _channels(batches)[0]] = 0


def negate_a_channel(batches: Batches) -> None:
    for batch in batches:
        batch[..., _channels(batches)[0]] *= -1


def swap_two_channels(batches: Batches) -> None:
    first, second = _channels(batches)
    for batch in batches:
        batch[..., [first, second]] = batch[..., [second, first]]


def shift_by_one_position(batches: Batches) -> None:
    for batch in batches:
        batch[...] = np.roll(batch, 1, axis=1)


def lose_a_rare_class(batches: Batches) -> None:
    """Of the channels that are ever the largest, the one that is so least often becomes an average one."""
    winners, wins = np.unique(_first_vectors(batches).argmax(-1), return_counts=True)
    for batch in batches:
        batch[..., winners[wins.argmin()]] = batch.mean(-1)


def mix_up_two_samples(batches: Batches) -> None:
    """One gets the other's answer."""
    batches[-1][0] = batches[-1][1]


def add_noise_to_one_sample(batches: Batches) -> None:
    """Half as large as its own variation."""
    item = batches[-1][0]
    item += 0.5 * item.std(-1, keepdims=True) * np.random.default_rng(0).standard_normal(item.shape, np.float32)


def put_in_one_nan(batches: Batches) -> None:
    batches[-1].flat[0] = np.nan


MUTATIONS: list[Callable[[Batches], None]] = [
    negate_the_head,
    scale_by_three_percent,
    zero_a_channel,
    negate_a_channel,
    swap_two_channels,
    shift_by_one_position,
    lose_a_rare_class,
    mix_up_two_samples,
    add_noise_to_one_sample,
    put_in_one_nan,
]


class Replay:
    """A runner that gives stored results, in their order."""

    name, is_emulated = "emulated", True

    def __init__(self, results: list[dict]) -> None:
        self._results = iter(results)

    def infer(self, feeds: dict) -> dict:
        return next(self._results)


@dataclass
class Subject:
    source: ModelSource
    converted: ModelSource
    samples: Samples
    precision: str = "fp16"

    def __post_init__(self) -> None:
        driver, graphs = load_driver(self.source), {LONE: prepare(self.source).model}
        self.reference = record_reference(driver, graphs, self.samples, ReferenceSettings())
        self.answers, self.results = (list(self._outputs(model)) for model in (self.source, self.converted))

    def _outputs(self, model: ModelSource) -> Iterator[dict]:
        with CpuRunner(emulate(model)) as runner:
            yield from (runner.infer(sample.feeds) for sample in self.reference.samples)

    def _first_output(self, mutation: Callable[[Batches], None] | None) -> Batches:
        batches = [next(iter(result.values())).copy() for result in self.results]
        if mutation:
            mutation(batches)
        return batches

    def changes_an_answer(self, mutation: Callable[[Batches], None]) -> bool:
        """An answer is the largest score. For features it is each sample's nearest other, and a NaN spoils any."""
        before, after = self._first_output(None), self._first_output(mutation)
        name, sample = next(iter(self.results[0])), next(iter(self.reference.samples))
        answers = _nearest_others if kind_of(name, before[0], sample) is Kind.EMBEDDING else _largest_scores
        return any(np.isnan(batch).any() for batch in after) or not np.array_equal(answers(before), answers(after))

    def refusals(self, mutation: Callable[[Batches], None] | None = None) -> tuple[bool, bool, bool]:
        """Whether each gate refuses the conversion."""
        name = next(iter(self.results[0]))
        results = [
            result | {name: batch} for result, batch in zip(self.results, self._first_output(mutation), strict=True)
        ]
        budget = Budget.parse(self.precision)
        session = Session({LONE: Replay(results)})
        validation = self.reference.compare(session, budget, range(len(results)), Shortcuts(brief=True))
        by_polygraphy = not all(map(polygraphy_accepts, self.answers, results))
        return not validation.passed, validation.drift > budget.max_drift, by_polygraphy


def _largest_scores(batches: Batches) -> np.ndarray:
    return _first_vectors(batches).argmax(-1)


def _nearest_others(batches: Batches) -> np.ndarray:
    vectors = _first_vectors(batches)
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(1)


def polygraphy_accepts(reference: dict, candidate: dict) -> bool:
    from polygraphy.comparator import IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        return all(SimpleCompareFunc()(IterationResult(reference), IterationResult(candidate)).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(recipe_paths()))
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder that the zoo filled")
    parser.add_argument("--precision", choices=["fp16", *SCHEMES], default="fp16")
    arguments = parser.parse_args()
    # The faults go into one graph's output, and a folder is judged on what it generates.
    recipes = [name for name in arguments.recipes if not find_recipe(name).is_of_graphs]
    # Each row counts the models in which the fault must be caught, and then those in which each gate did.
    caught = {mutation: np.zeros(1 + len(GATES), int) for mutation in MUTATIONS}
    false_alarms = np.zeros(1 + len(GATES), int)
    for name in recipes:
        source = arguments.out / name / "model.onnx"
        samples, converted = (
            load_recipe(name).samples(load_driver(source)),
            source.with_name(f"model.{arguments.precision}.onnx"),
        )
        if arguments.precision in SCHEMES and not converted.exists():
            onnx_amp.convert(source, converted, precision=arguments.precision, data=samples)
        subject = Subject(source, converted, samples, arguments.precision)
        false_alarms += (True, *subject.refusals())
        for mutation in MUTATIONS:
            counts = arguments.precision not in SCHEMES or subject.changes_an_answer(mutation)
            caught[mutation] += counts * np.array([True, *(found := subject.refusals(mutation))])
            print(name, mutation.__name__, counts, *found, file=sys.stderr, flush=True)

    rows = [
        [mutation.__name__.replace("_", " ").capitalize().replace("nan", "NaN"), *counts]
        for mutation, counts in caught.items()
    ]
    rows += [["**Faults caught**", *sum(caught.values())], ["**Correct conversions refused**", *false_alarms]]
    for cells in ["Fault", "Of", *GATES], ["---", *["---:"] * (1 + len(GATES))], *rows:
        print(f"| {' | '.join(map(str, cells))} |")
    if false_alarms[1] or any(counts[1] < counts[0] for counts in caught.values()):
        sys.exit("The verdict was wrong at least once.")


if __name__ == "__main__":
    main()
