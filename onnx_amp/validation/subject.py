"""What is converted or validated: a lone graph, a graph that is fed its own state, or a folder of graphs."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Protocol

import onnx_ir as ir

from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.errors import InputError
from onnx_amp.graph.folder import is_folder, open_folder
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.links import Links, state_links, states_by_name
from onnx_amp.graph.load import ModelSource, describe
from onnx_amp.graph.prepare import Prepared, prepare
from onnx_amp.graph.ranges import Ranges
from onnx_amp.metrics import Budget, Validation
from onnx_amp.options.choices import Runtime, TaskName
from onnx_amp.options.declared import RolloutOptions
from onnx_amp.planning.patterns.states import likely_states
from onnx_amp.samples import Data, Sample, Samples, open_samples
from onnx_amp.validation.evidence import Size
from onnx_amp.validation.generation import GenerationReference, open_prompts
from onnx_amp.validation.generator import find_generator
from onnx_amp.validation.largest import Built
from onnx_amp.validation.reference import Reference
from onnx_amp.validation.runners import Candidate
from onnx_amp.validation.streams import StreamReference, open_stream

_OF_GENERATORS = None, TaskName.SPEECH, TaskName.TEXT_GENERATION


class Answers(Protocol):
    """The FP32 model's, however it was run. Graphs go by file name, and a lone model's has no name."""

    samples: Samples
    stress: list[Sample]
    sizes: Sequence[Size]
    has_separate_samples: bool
    ranges: dict[str, Ranges]
    stress_ranges: dict[str, Ranges]

    def judge(
        self,
        candidates: Mapping[str, Candidate],
        runtime: Runtime,
        budget: Budget,
        indices: Sequence[int] | None = None,
        *,
        stress: Sequence[str] | None = None,
        brief: bool = False,
    ) -> Validation: ...


class OneStep:
    """The answers of one graph that runs once for each sample."""

    has_separate_samples = True

    def __init__(self, graph: str, reference: Reference) -> None:
        self.graph, self.reference = graph, reference
        self.samples, self.stress = reference.samples, reference.stress
        self.sizes: Sequence[Size] = reference.evidence.sizes
        self.ranges, self.stress_ranges = {graph: reference.ranges}, {graph: reference.stress_ranges}

    def judge(
        self,
        candidates: Mapping[str, Candidate],
        runtime: Runtime,
        budget: Budget,
        indices: Sequence[int] | None = None,
        *,
        stress: Sequence[str] | None = None,
        brief: bool = False,
    ) -> Validation:
        validation = self.reference.judge(candidates[self.graph], runtime, budget, indices, stress=stress, brief=brief)
        validation.warnings += () if brief else _unfed_state(self.reference.model)
        return validation


class Subject:
    def __init__(self, source: ModelSource, options: RolloutOptions) -> None:
        self.label, self._options = describe(source), options
        self.folder = open_folder(str(source)) if is_folder(source) else None
        self.generator = find_generator(self.folder) if self.folder else None
        if options.state and self.folder and (self.generator or len(self.folder.graphs) > 1):
            raise InputError(f"--state is for one graph. Those in {self.label} are wired by the names of their ends.")
        self.sources: Mapping[str, ModelSource] = self.folder.graphs if self.folder else {"": source}
        self.graphs: dict[str, Prepared] = {name: prepare(graph) for name, graph in self.sources.items()}
        first = next(iter(self.graphs.values())).model
        self.links: Links = state_links(options.state, output_specs(first), input_specs(first))
        if self.generator:
            self.links = self.generator.links

    def samples(self, data: Data) -> Samples:
        first = next(iter(self.graphs.values())).model
        if self._options.state:
            return open_stream(data, first, self._options.state)
        return open_prompts(self.folder, data) if self.folder else open_samples(data, input_specs(first))

    def answers(
        self,
        models: Mapping[str, ir.Model],
        samples: Samples,
        task: TaskName | None,
        built: Built,
        *,
        calibrate: bool = False,
        for_engine: bool = False,
    ) -> Answers:
        """Runs `models`, which are its graphs in FP32, on the samples and at the largest shapes that are built."""
        built.check_names(models.values())
        if self.folder and self.generator:
            if task not in _OF_GENERATORS:
                raise InputError(f"--task {task}: {self.label} holds a generator, which is judged by its tokens.")
            most = self._options.max_new_tokens
            return GenerationReference(self.folder, self.generator, models, samples, most, built, calibrate=calibrate)
        [(name, model)] = models.items()
        if self._options.state:
            if task not in (None, TaskName.NONE):
                raise InputError(f"--task {task} does not apply to a stream, whose outputs are judged by their drift.")
            return StreamReference(
                name, model, samples, self._options.state, built, label=self.label, calibrate=calibrate
            )
        largest = partial(built.of, name, input_specs(model))
        return OneStep(
            name,
            Reference(
                model, samples, label=self.label, largest=largest, calibrate=calibrate, for_engine=for_engine, task=task
            ),
        )


def _unfed_state(model: ir.Model) -> Iterator[str]:
    pairs = states_by_name(output_specs(model), input_specs(model))
    if not pairs and len(model.graph.inputs) > 1 and len(model.graph.outputs) > 1:
        outputs = {state.name: output.name for state, output in likely_states(Dataflow(model))}
        pairs = [f"{output}={state}" for state, output in outputs.items()]
    if pairs:
        yield (
            "The model seems to have state, and was judged one step at a time, so errors that add up go unseen. "
            f"Give --state {shlex.quote(','.join(pairs))}, with samples that are the steps of a stream."
        )
