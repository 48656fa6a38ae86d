"""Breaks each conversion on purpose, and counts what the verdict catches: `python -m benchmarks.mutations`.

It reads what `make zoo` left under build/, and exits 1 if a fault gets through or a correct conversion fails.
Both models run once, on the emulator. Each fault is then put into the first output of the converted model.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnx_amp.execution.drivers import load_driver
from onnx_amp.execution.session import Session
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.model import LONE
from onnx_amp.graph.prepare import prepare
from onnx_amp.metrics import Budget
from onnx_amp.operations.recipe import find_recipe, recipe_paths
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.rewrite.emulation import emulate
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.samples import Samples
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

    def __post_init__(self) -> None:
        driver, graphs = load_driver(self.source), {LONE: prepare(self.source).model}
        self.reference = record_reference(driver, graphs, self.samples, ReferenceSettings())
        self.answers, self.results = (list(self._outputs(model)) for model in (self.source, self.converted))

    def _outputs(self, model: ModelSource) -> Iterator[dict]:
        with CpuRunner(emulate(model)) as runner:
            yield from (runner.infer(sample.feeds) for sample in self.reference.samples)

    def refusals(self, mutation: Callable[[Batches], None] | None = None) -> tuple[bool, bool, bool]:
        """Whether each gate refuses the conversion."""
        name = next(iter(self.results[0]))
        batches = [result[name].copy() for result in self.results]
        if mutation:
            mutation(batches)
        results = [result | {name: batch} for result, batch in zip(self.results, batches, strict=True)]
        budget = Budget.parse("fp16")
        session = Session({LONE: Replay(results)})
        validation = self.reference.compare(session, budget, range(len(results)), Shortcuts(brief=True))
        by_polygraphy = not all(map(polygraphy_accepts, self.answers, results))
        return not validation.passed, validation.drift > budget.max_drift, by_polygraphy


def polygraphy_accepts(reference: dict, candidate: dict) -> bool:
    from polygraphy.comparator import IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        return all(SimpleCompareFunc()(IterationResult(reference), IterationResult(candidate)).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(recipe_paths()))
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder that the zoo filled")
    arguments = parser.parse_args()
    # The faults go into one graph's output, and a folder is judged on what it generates.
    arguments.recipes = [name for name in arguments.recipes if not find_recipe(name).is_of_graphs]
    caught = {mutation: np.zeros(len(GATES), int) for mutation in MUTATIONS}
    false_alarms = np.zeros(len(GATES), int)
    for name in arguments.recipes:
        source = arguments.out / name / "model.onnx"
        samples = load_recipe(name).samples(load_driver(source))
        subject = Subject(source, source.with_name("model.fp16.onnx"), samples)
        false_alarms += subject.refusals()
        for mutation in MUTATIONS:
            caught[mutation] += (found := subject.refusals(mutation))
            print(name, mutation.__name__, *found, file=sys.stderr, flush=True)

    models = len(arguments.recipes)
    rows = [
        [mutation.__name__.replace("_", " ").capitalize().replace("nan", "NaN"), *counts]
        for mutation, counts in caught.items()
    ]
    rows.append([f"**Faults caught, of {models * len(MUTATIONS)}**", *sum(caught.values())])
    rows.append([f"**Correct conversions refused, of {models}**", *false_alarms])
    for cells in [f"Caught, of {models} models", *GATES], ["---", *["---:"] * len(GATES)], *rows:
        print(f"| {' | '.join(map(str, cells))} |")
    if false_alarms[0] or any(counts[0] < models for counts in caught.values()):
        sys.exit("The verdict was wrong at least once.")


if __name__ == "__main__":
    main()
