"""Opens the samples for a driver, and records the FP32 model's outputs on them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_amp.execution.driver import Driver
from onnx_amp.execution.drivers import load_driver
from onnx_amp.execution.generator import Generator
from onnx_amp.execution.session import Session
from onnx_amp.execution.stream import Stream
from onnx_amp.exporters.preprocess import Preprocessor
from onnx_amp.graph.load import ModelSource
from onnx_amp.rewrite.widen import widened_copy
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Data, Samples
from onnx_amp.samples.sources import BATCH_SIZE
from onnx_amp.validation.each_sample import SampleOutputs
from onnx_amp.validation.generation import GenerationOutputs
from onnx_amp.validation.reference import ReferenceOutputs, ReferenceSettings
from onnx_amp.validation.streams import StreamOutputs

_STEP_BY_STEP: dict[type[Driver], type[ReferenceOutputs[Any]]] = {Stream: StreamOutputs, Generator: GenerationOutputs}
"""The drivers that are judged step by step. Any other is judged by what its `run` returns for each sample."""


def samples_for(
    driver: Driver,
    data: Data,
    *,
    preprocessor: Preprocessor | None = None,
    batch_size: int = BATCH_SIZE,
    limit: int | None = None,
) -> Samples:
    """Opens the data for a driver. By default, media go through the model's own tokenizer or processor."""
    return _reference_class(driver).open_samples(driver, data, preprocessor, batch_size, limit)


def record_reference(
    driver: Driver, graphs: Mapping[str, ir.Model], samples: Samples, settings: ReferenceSettings
) -> ReferenceOutputs[Any]:
    """Runs `graphs`, which are the driver's and prepared, on the samples and at the largest shapes that are built."""
    settings.built.check_names(graphs.values())
    return _reference_class(driver)(driver, graphs, samples, settings).record()


def feeds_by_graph(driver: Driver, data: Data, max_new_tokens: int) -> Mapping[str, Iterable[Arrays]]:
    """Returns feeds of every shape that each graph can meet on these samples."""
    return _reference_class(driver).feeds_to_build_for(driver, samples_for(driver, data), max_new_tokens)


def step_feeds(samples: Samples, source: ModelSource, state: Sequence[str]) -> Iterator[Arrays]:
    """Yields the feeds of each step of a stream, with the FP32 model's state."""
    stream = load_driver(source, state)
    assert isinstance(stream, Stream)
    with Session({name: CpuRunner(widened_copy(graph)) for name, graph in stream.model.graphs.items()}) as session:
        yield from (feeds for feeds, _ in stream.steps(session, (sample.feeds for sample in samples)))


def _reference_class(driver: Driver) -> type[ReferenceOutputs[Any]]:
    return _STEP_BY_STEP.get(type(driver), SampleOutputs)
