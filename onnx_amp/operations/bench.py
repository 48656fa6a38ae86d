"""Latency and throughput on the GPU, side by side."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.graph.interface import TensorSpec, input_specs
from onnx_amp.graph.load import ModelSource, describe, load
from onnx_amp.options.choices import Flavor
from onnx_amp.options.declared import BenchOptions
from onnx_amp.options.shapes import Shape, Shapes
from onnx_amp.reports.report import Report
from onnx_amp.runtimes import devices
from onnx_amp.runtimes.results import Manifest, Port, Timing
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.runtimes.tensorrt.manifest import is_engine, read_manifest
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest
from onnx_amp.runtimes.tensorrt.resolution import resolve_profiles
from onnx_amp.runtimes.tensorrt.runner import TensorRTRunner
from onnx_amp.runtimes.tensorrt.timing import Times

if TYPE_CHECKING:
    from onnx_amp.samples.sample import Data


def bench(
    models: Sequence[ModelSource],
    *,
    shapes: Shapes | None = None,
    data: "Data | None" = None,
    warmup: float = BenchOptions.warmup.default,
    duration: float = BenchOptions.duration.default,
) -> Report:
    """Times engines, or ONNX models after building them. Speed-ups are against the first.

    All get the same inputs: the first sample of `data`, or else made-up values of the given `shapes`, or
    of those that each profile of the first engine is tuned for. `warmup` and `duration` are seconds for each model.
    """
    options = BenchOptions.among(locals())
    models = [models] if isinstance(models, str | os.PathLike | onnx.ModelProto | ir.Model) else models
    if not models:
        raise InputError("Give at least one model or engine to time.")
    if shapes is not None and data is not None:
        raise InputError("Give --shapes or --data, not both: a sample has its own shapes.")
    request = ShapeRequest.parse(shapes)
    for model in models:
        if isinstance(model, str | os.PathLike) and not os.access(model, os.R_OK):
            raise InputError(f"Cannot read {model}: there is no such file, or no permission.")
        if isinstance(model, str | os.PathLike) and os.path.isdir(model):
            raise InputError(f"{model} is a folder. Name one graph or engine in it, or time them all with `run`.")
    if reason := devices.why_no_gpu():
        raise UnavailableError(f"bench needs a GPU, and {reason}. The emulator's time says nothing about speed.")

    cases = {"": request} if shapes is not None or data is not None else _cases(models[0])
    timings = [timing for case, asked in cases.items() for timing in _timings(models, case, asked, data, options)]
    return Report(command="bench", model=describe(models[0]), timings=timings)


def _manifest_of(model: ModelSource) -> Manifest | None:
    return read_manifest(model) if is_engine(model) else None


def _shared_flavor(models: Sequence[ModelSource]) -> Flavor:
    """Returns the engines' flavour, so that an ONNX model beside them differs in its precision alone."""
    flavors = {manifest.flavor for manifest in map(_manifest_of, models) if manifest}
    if len(flavors) > 1:
        raise InputError("These engines are of both TensorRT and TensorRT-RTX. Time each flavour by its own command.")
    return next(iter(flavors), Flavor.AUTO)


def _cases(first: ModelSource) -> dict[str, ShapeRequest]:
    """Returns a case for each profile of an engine, at the shapes that it is tuned for. Each has its own kernels."""
    manifest = _manifest_of(first)
    if not (manifest and manifest.other_profiles):
        return {"": ShapeRequest()}
    return {case: ShapeRequest(opt=shapes) for case, shapes in tuned_shapes(manifest).items()}


def tuned_shapes(manifest: Manifest, graph: str = "") -> dict[str, dict[str, Shape]]:
    """Returns the shapes that each profile is tuned for, under the name of its case."""
    cases = {}
    for index, profile in enumerate(manifest.profiles):
        case = ", ".join(filter(None, [graph, f"profile {index}" if manifest.other_profiles else ""]))
        cases[case] = {name: limits.opt for name, limits in profile.items()}
    return cases


def _timings(
    models: Sequence[ModelSource], case: str, request: ShapeRequest, data: "Data | None", options: BenchOptions
) -> list[Timing]:
    feeds: Arrays = {}
    timings, flavor = [], _shared_flavor(models)
    for model in models:
        from_onnx = not is_engine(model)
        if from_onnx and data is not None:
            feeds = _first_sample(data, input_specs(load(model))) | feeds
        with TensorRTRunner(model, [feeds] if feeds else [], shapes=request, flavor=flavor) as runner:
            if not from_onnx and data is not None:
                feeds = _first_sample(data, [_spec(port) for port in runner.inputs]) | feeds
            feeds = _made_up(runner, request) | feeds
            with progress.task(f"Timing {describe(model)}"):
                times = runner.time(feeds, warmup=options.warmup, duration=options.duration)
            timings.append(_timing(describe(model), runner, feeds, times))
    for timing in timings:
        timing.case, timing.speedup = case, timings[0].median_ms / timing.median_ms
    return timings


def _first_sample(data: "Data", inputs: Sequence[TensorSpec]) -> Arrays:
    from onnx_amp.samples.sources import open_samples

    samples = open_samples(data, inputs)
    cut = samples.tentative_batches  # only the shape matters here, so the axis's name decides
    return dict((cut.unsplit if cut and not cut.is_named_batch else samples.loaders)[0]().feeds)


def _spec(port: Port) -> TensorSpec:
    return TensorSpec(port.name, np.dtype(port.dtype), tuple(None if dim < 0 else dim for dim in port.shape))


def _made_up(runner: TensorRTRunner, request: ShapeRequest) -> Arrays:
    """Returns inputs to time.

    Floats get noise, since a GPU runs zeros cooler and faster. Integers get ones, which suit token ids and masks alike.
    """
    tuned = {name: limits.opt for name, limits in runner.profiles[0].items()}
    like_tuned = {port.name: _shaped(port, tuned[port.name]) for port in runner.inputs}
    [profile] = resolve_profiles(runner.declared_inputs, request, [like_tuned]).profiles
    generator = np.random.default_rng(0)
    feeds: Arrays = {}
    for port in runner.inputs:
        shape = profile[port.name].opt if port.name in profile else port.shape
        if port.is_shape_tensor:
            feeds[port.name] = _shaped(port, shape)
        elif "float" in port.dtype:
            feeds[port.name] = generator.standard_normal(shape, np.float32)
        else:
            feeds[port.name] = np.ones(shape, port.dtype)
    return feeds


def _shaped(port: Port, shape: Shape) -> np.ndarray:
    """Returns an array of that extent, which takes no memory."""
    return np.array(shape).reshape(port.shape) if port.is_shape_tensor else np.broadcast_to(0, shape)


def _timing(model: str, runner: TensorRTRunner, feeds: Mapping[str, np.ndarray], times: Times) -> Timing:
    return Timing(
        model=model,
        runtime=runner.name,
        gpu=devices.gpus()[0].name,
        precision=runner.precision,
        shapes={port.name: list(np.shape(feeds[port.name])) for port in runner.inputs},
        iterations=len(times.latencies),
        median_ms=1e3 * float(np.median(times.latencies)),
        p95_ms=1e3 * float(np.percentile(times.latencies, 95)),
        throughput=1 / times.interval,
        upload_ms=1e3 * float(np.median(times.uploads)),
        download_ms=1e3 * float(np.median(times.downloads)),
    )
