"""Carries out each stage: it fetches or makes the stage's files, and adds its part to the run's report."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from onnx_amp.checks import Check, Status
from onnx_amp.errors import BudgetError, InputError, UnavailableError
from onnx_amp.execution.drivers import load_driver
from onnx_amp.exporters.hub_files import is_companion
from onnx_amp.files import copy_file
from onnx_amp.graph.interface import TensorSpec, input_specs
from onnx_amp.graph.load import ModelSource, load
from onnx_amp.graph.model import Model
from onnx_amp.operations.build import build, builder_identity
from onnx_amp.operations.convert import convert
from onnx_amp.operations.diagnose import add_diagnosis
from onnx_amp.operations.engine_repair import REPAIR_CHECK, repair_on_engines
from onnx_amp.operations.validate import validate
from onnx_amp.options.choices import Runtime, Target
from onnx_amp.options.declared import BudgetTable, BuildTable, ConvertOptions, Policy, RolloutOptions
from onnx_amp.pipeline.bench_stage import time_engines
from onnx_amp.pipeline.cache import StageOutput
from onnx_amp.pipeline.definition import Stage
from onnx_amp.pipeline.export_stage import export_checked
from onnx_amp.pipeline.ingredients import ingredients_of
from onnx_amp.pipeline.job import SHAPE_RANGE, Job
from onnx_amp.pipeline.loadable import options_for_package
from onnx_amp.pipeline.out_folder import files_of_model
from onnx_amp.pipeline.package import package
from onnx_amp.pipeline.stage_cache import Lookup, StageCache
from onnx_amp.reports.engines import engines_of, set_engines
from onnx_amp.reports.report import FileEntry, Report
from onnx_amp.runtimes import devices
from onnx_amp.runtimes.arrays import shape_only
from onnx_amp.runtimes.results import Engine
from onnx_amp.runtimes.tensorrt.audit import is_audit
from onnx_amp.runtimes.tensorrt.failures import UnbuildableError
from onnx_amp.runtimes.tensorrt.manifest import engine_for, with_manifest
from onnx_amp.samples.sample import Sample, Samples
from onnx_amp.text import some
from onnx_amp.validation.recording import step_feeds


class NoSamplesError(InputError):
    """The stage cannot run without sample inputs."""


@dataclass
class Stages:
    """Has a method for each `Stage`, which returns whether the cache served it.

    A stage that cannot run on this machine raises UnavailableError.
    """

    job: Job
    report: Report
    cache: StageCache
    needs_no_engine: bool = False
    """The model is for ONNX Runtime alone, and TensorRT has refused it."""
    _conversion: Lookup | None = None
    """The convert stage also measures its result, which the validate stage judges."""
    _build: Lookup | None = None
    """The build stage also lists its kernels, which the audit stage judges."""
    _rejected: ModelSource | None = None
    """This is the best model of a conversion that missed its budget. It is never written, but can be diagnosed."""
    _were_run: list[str] = field(default_factory=list)
    """The engines of these graphs ran on a GPU."""

    def export(self) -> bool:
        self.report.export, is_cached = export_checked(self.job, self.cache)
        self.report.checks += self.report.export.checks
        self._add_file("source", self._source)
        return is_cached

    def convert(self) -> bool:
        job, report, cache = self.job, self.report, self.cache
        samples = job.samples
        options = self._convert_options
        self._record_ingredients()

        def make() -> StageOutput:
            keywords = self._with_pixel_ranges(options).given
            try:
                result = convert(self._source, self._model, data=samples, save_plan=job.folder.plan, **keywords)
            except BudgetError as error:
                with suppress(InputError):  # A folder has no one graph to trace.
                    self._rejected = error.result.model
                return StageOutput(error.result.report)
            return StageOutput(result.report, [*files_of_model(self._model), job.folder.plan])

        depends = [cache.digest(self._source), options, cache.named_samples_key, job.recipe.image_steps_key]
        # An entry that the emulator judged serves every machine.
        is_cacheable = job.options.runtime is Runtime.EMULATED and not job.runs_user_metric
        self._conversion = cache.get(Stage.CONVERT, depends if is_cacheable else None, make)
        made = self._conversion.report
        self._adopt(made, "plan", "summary", "peaks", "proof", "bounds")
        # A plan that was repaired on the engine is replayed, and keeps the account of its search.
        report.search = made.search or report.search
        report.quantising = made.quantising or report.quantising
        report.warnings += made.warnings
        if not made.validation:  # The validate stage says for itself that drift was not measured.
            report.checks += [check for check in made.checks if check.name != "drift"]
        if made.passed:
            self._add_file("model", self._model)
        self._add_file("plan", job.folder.plan)
        return self._conversion.is_cached

    def validate(self) -> bool:
        """Takes over the figures and checks of the conversion, which has measured its result already."""
        if not (self._conversion and self._conversion.report.validation):
            raise NoSamplesError("there are no samples to measure drift on: give --data")
        made = self._conversion.report
        self._adopt(made, "validation", "prediction", "baseline", "baseline_summary", "baseline_error")
        self.report.checks += made.checks
        return self._conversion.is_cached

    def build(self) -> bool:
        job = self.job
        options = BuildTable.among(job.options.given).given
        path = job.folder.engine(job.precision)
        identity = builder_identity(job.options.flavor)
        has_shapes = any(map(options.get, ("shapes", "profiles", *SHAPE_RANGE)))
        inputs = (spec for graph in self._source_graphs for spec in input_specs(load(graph)))
        if not (has_shapes or job.samples or all(map(_is_static, inputs))):
            raise NoSamplesError("a dynamic input needs a range: give --data, --shapes or --profile")
        plan = job.folder.plan if Stage.AUDIT in job.pipeline.stages else None

        def make() -> StageOutput:
            data = self._shapes_to_build_for()
            built = build(self._model, path, data=data, max_new_tokens=job.options.max_new_tokens, plan=plan, **options)
            return StageOutput(
                built, [file for graph in engines_of(built) for file in with_manifest(engine_for(graph, path))]
            )

        # Every build rewrites the timing cache, so its content must not be in the key.
        keyed = {**options, "timing_cache": str(job.options.timing_cache)}
        depends = [self.cache.digest(self._model), plan, keyed, identity, self.cache.samples_key, self._rollout]
        try:
            self._build = self.cache.get(Stage.BUILD, depends, make)
        except UnbuildableError as error:
            if self.report.plan is None or self.report.plan.target.covers(Target.TENSORRT):
                raise
            self.needs_no_engine = True
            raise UnavailableError(f"the model is for ONNX Runtime, and {_one_line(error)}") from error
        made = self._build.report
        self.report.warnings += made.warnings
        self.report.checks += [check for check in made.checks if not is_audit(check)]
        engines = engines_of(made)
        moved = {name: _relocated(each, self._model / name, engine_for(name, path)) for name, each in engines.items()}
        set_engines(self.report, moved)
        for engine in engines.values():
            self.report.versions[engine.manifest.flavor.product] = engine.manifest.tensorrt_version
        if made.passed:
            # `build` keeps companions that are there already, taking them for the user's. Here they are the run's own.
            model = Model.at(self._model)
            for file in filter(is_companion, model.companions):
                copy_file(file, model.place_in(path, file))
            self.report.files["engine"] = FileEntry(path=str(path), size=sum(each.size for each in engines.values()))
        return self._build.is_cached

    def audit(self) -> bool:
        """Takes over the build's checks on its kernels.

        A listing that was read and shows nothing either way does not block the run, since no rerun would change it.
        """
        unread = [graph for graph, engine in self._engines.items() if engine.audit is None]
        assert self._build is not None  # There are engines.
        if unread:
            # What the other graphs show still counts.
            self.report.checks += self._build.report.checks_that(Status.FAILED)
            which = f" for {some(unread)}" if any(unread) else ""
            raise UnavailableError(f"this TensorRT's listing of kernels was not recognised{which}")
        self.report.checks += filter(is_audit, self._build.report.checks)
        return self._build.is_cached

    def validate_engine(self) -> bool:
        """Runs the engines on a GPU, and compares them with FP32.

        A model that needs no engine runs on ONNX Runtime's CUDA provider, as it will be served.
        """
        machine = None if self.needs_no_engine else self._machine()
        if not (samples := self.job.samples):
            raise NoSamplesError("there are no samples to run the engine on: give --data")
        if machine and (missing := [graph for graph in self._graph_names if graph not in self._engines]):
            raise UnavailableError(
                f"it runs every graph, and {some(missing)} did not build: leave that out of the folder"
            )
        budget = BudgetTable.among({**self.job.options.given, "min_share": None}).given | self._rollout

        def make() -> StageOutput:
            role, runtime = ("engine", Runtime.TENSORRT) if machine else ("model", Runtime.CUDA)
            return StageOutput(validate(self._source, self.report.files[role].path, samples, runtime=runtime, **budget))

        depends = [self.cache.digest(self._source), machine, budget, self.cache.named_samples_key]
        is_cacheable = machine and not self.job.runs_user_metric
        made, is_cached = self.cache.get(Stage.VALIDATE_ENGINE, depends if is_cacheable else None, make)
        # The conversion ran the emulator, so the prediction need not be made again.
        self.report.prediction = self.report.prediction or self.report.validation
        self.report.validation = made.validation
        self.report.checks += [c.model_copy(update={"name": f"engine {c.name}"}) for c in made.checks]
        self.report.warnings += made.warnings
        self._were_run = list(engines_of(self.report))
        return is_cached

    def repair_on_engine(self) -> bool:
        """Searches for a plan that the engine passes with, and returns whether it found one.

        If it did, every stage but the export must run again.
        """
        job, report, cache = self.job, self.report, self.cache
        options = self._convert_options
        samples = job.samples
        if not (report.plan and samples and self._were_run) or job.options.plan or job.options.time_limit == 0:
            return False
        search = partial(repair_on_engines, report, report.plan, samples, self._with_pixel_ranges(options))
        depends = [cache.digest(self._source), report.plan, options, self._machine(), cache.named_samples_key]
        try:
            made, _ = cache.get("repair", None if job.runs_user_metric else depends, lambda: StageOutput(search()))
        except (InputError, UnavailableError) as error:  # An error in the repair must not hide the verdict.
            report.checks.append(Check.not_run(REPAIR_CHECK, _one_line(error).rstrip(".")))
            return False
        if made.plan is None:
            report.checks[:0] = made.checks  # The headline shows the first failed check.
            return False
        self._start_again_with(made)
        return True

    def _start_again_with(self, repair: Report) -> None:
        """Makes the conversion replay the repair's plan, and clears the report of all that came after the export."""
        report = self.report
        replaced_by_plan = {"policy", *Policy.declared()}
        others = {name: value for name, value in self._convert_options.items() if name not in replaced_by_plan}
        self._convert_options = {**others, "plan": repair.plan}
        self._adopt(repair, "warnings", "search", "quantising")
        report.checks = list(report.export.checks if report.export else ())
        report.validation = report.prediction = None
        set_engines(report, {})
        self.cache.forget_digest(self._model)
        del report.files["model"], report.files["engine"]

    def bench(self) -> bool:
        least = self.job.pipeline.bench.min_speedup
        summary = self.report.summary
        if least > 1 and summary and summary.macs and not summary.low_macs:  # This needs no GPU, so is never waived.
            detail = f"no multiply-accumulate is 16-bit, and the pipeline needs a speed-up of {least:g}x"
            self.report.checks.append(Check(name="16-bit arithmetic", status=Status.FAILED, detail=detail))
            return False
        machine = self._machine()
        made, is_cached = self.cache.get(
            Stage.BENCH,
            [self.cache.digest(self._source), machine, least],
            lambda: StageOutput(time_engines(self.report, self._source, self._model, least)),
        )
        self.report.timings = made.timings
        self.report.checks += made.checks
        return is_cached

    def package(self) -> bool:
        repository = self.job.folder.package
        samples = self.job.samples
        preprocessor = samples.preprocessor if samples else None
        files, notes = package(
            self.report, repository, were_run=self._were_run, samples=samples or (), preprocessor=preprocessor
        )
        self.report.warnings += notes
        size = sum(path.stat().st_size for path in files)
        self.report.files["package"] = FileEntry(path=str(repository), size=size)
        return False

    def diagnose(self) -> None:
        """Traces the drift through the graph. The diagnosis explains a verdict, and never changes it."""
        validation = self.report.prediction or self.report.validation
        samples = self.job.samples
        if not (validation and samples) or validation.steps:
            return
        cache = self.cache
        limit = self.job.options.max_drift

        def make() -> StageOutput:
            traced = Report(command="diagnose", model=self.report.model, validation=validation)
            add_diagnosis(traced, self._source, self._rejected or self._model, samples, max_drift=limit)
            return StageOutput(traced)

        depends = [cache.digest(self._source), cache.digest(self._model), cache.named_samples_key, limit]
        made, _ = cache.get("diagnose", depends if self._rejected is None else None, make)
        self.report.diagnosis = made.diagnosis
        self.report.warnings += made.warnings

    def _with_pixel_ranges(self, options: Mapping[str, Any]) -> ConvertOptions:
        """Adds the input ranges that the recipe's image preprocessing gives. The user's own ranges outrank them."""
        recipe = self.job.recipe
        ranges = recipe.input_ranges(load_driver(self._source).inputs) if recipe.image_steps_key else []
        return ConvertOptions(input_range=ranges).updated(**options)

    def _record_ingredients(self) -> None:
        def make() -> StageOutput:
            ingredients = ingredients_of(self._source_graphs, self.job.samples)
            return StageOutput(Report(command="run", model="", ingredients=ingredients))

        made, _ = self.cache.get("ingredients", [self.cache.digest(self._source), self.cache.samples_key], make)
        self.report.ingredients = made.ingredients

    def _adopt(self, made: Report, *parts: str) -> None:
        """Copies these parts of a stage's report into the run's."""
        for part in parts:
            setattr(self.report, part, getattr(made, part))

    def _add_file(self, role: str, path: Path) -> None:
        self.report.files[role] = FileEntry(path=str(path), size=sum(f.stat().st_size for f in files_of_model(path)))

    def _shapes_to_build_for(self) -> Samples | None:
        """Returns the samples whose shapes the engine must take. For a stream, the state's shapes are added."""
        samples = self.job.samples
        if not (samples and self.job.options.state):
            return samples
        steps = step_feeds(samples, self._source, self.job.options.state)
        loaders = [partial(Sample, "a step", {name: shape_only(feed) for name, feed in step.items()}) for step in steps]
        return Samples(loaders, samples.description)

    def _machine(self) -> list[object]:
        """Identifies the engines and the GPU for a cache key. Raises UnavailableError if either is missing."""
        engines = {graph: engine.manifest.engine_sha256 for graph, engine in self._engines.items()}
        if reason := devices.why_no_gpu():
            raise UnavailableError(reason)
        return [engines, self.job.options.plugins, devices.gpus()[0].name, devices.driver_version()]

    @property
    def _source(self) -> Path:
        return self.job.folder.source

    @property
    def _model(self) -> Path:
        return self.job.folder.model(self.job.precision)

    @property
    def _engines(self) -> dict[str, Engine]:
        if not (engines := engines_of(self.report)):
            raise UnavailableError("no engine was built")
        return engines

    @property
    def _rollout(self) -> dict[str, Any]:
        return RolloutOptions.among(self.job.options.given).given

    @cached_property
    def _convert_options(self) -> dict[str, Any]:
        job = self.job
        options = ConvertOptions.among({**job.options.given, "data": None, "save_plan": None}).given
        return {**options, **options_for_package(job.pipeline, job.options, self._source_graphs)}

    @cached_property
    def _graph_names(self) -> list[str]:
        return list(Model.at(self._source).graphs)

    @property
    def _source_graphs(self) -> list[Path]:
        return [self._source / graph for graph in self._graph_names]


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _is_static(spec: TensorSpec) -> bool:
    return spec.has_default or (spec.shape is not None and all(isinstance(dim, int) for dim in spec.shape))


def _relocated(engine: Engine, model: Path, path: Path) -> Engine:
    """Returns the engine with this run's paths in its trtexec line, since a cached one was built elsewhere."""
    paths = {"--onnx": model, "--saveEngine": path}
    words = [
        f"{flag}={paths[flag]}" if (flag := word.partition("=")[0]) in paths else word
        for word in shlex.split(engine.trtexec)
    ]
    return engine.model_copy(update={"trtexec": shlex.join(words)})
