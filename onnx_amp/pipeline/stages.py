"""What each stage does: fetch or make its files, and add its part to the run's report."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from onnx_amp.checks import Check, Status
from onnx_amp.errors import BudgetError, InputError, UnavailableError
from onnx_amp.execution.drivers import load_driver
from onnx_amp.exporters.hub_files import files_fingerprint, is_companion
from onnx_amp.files import copy_file
from onnx_amp.graph.interface import TensorSpec, input_specs
from onnx_amp.graph.layout import files_in
from onnx_amp.graph.load import ModelSource, load
from onnx_amp.graph.model import Model
from onnx_amp.graph.save import with_data
from onnx_amp.operations.bench import bench, tuned_shapes
from onnx_amp.operations.beside_fp16 import competes_with_fp16
from onnx_amp.operations.build import build, builder_identity
from onnx_amp.operations.convert import convert
from onnx_amp.operations.diagnose import add_diagnosis
from onnx_amp.operations.engine_repair import REPAIR_CHECK, repair_on_engines
from onnx_amp.operations.export_samples import UserSamples
from onnx_amp.operations.validate import validate
from onnx_amp.options.choices import Runtime, Target
from onnx_amp.options.declared import BudgetTable, BuildTable, ConvertOptions, Policy, RolloutOptions
from onnx_amp.pipeline.cache import Cache, Made
from onnx_amp.pipeline.cache_keys import key, sample_names, samples_key
from onnx_amp.pipeline.definition import Stage
from onnx_amp.pipeline.export_stage import export_checked
from onnx_amp.pipeline.ingredients import ingredients_of
from onnx_amp.pipeline.job import SHAPE_RANGE, Job
from onnx_amp.pipeline.loadable import options_for_package
from onnx_amp.pipeline.package import package
from onnx_amp.reports.engines import engines_of, set_engines
from onnx_amp.reports.privacy import hide_samples
from onnx_amp.reports.report import FileEntry, Report
from onnx_amp.rewrite.dequantise import dequantised
from onnx_amp.runtimes import devices
from onnx_amp.runtimes.arrays import shape_only
from onnx_amp.runtimes.results import Engine
from onnx_amp.runtimes.tensorrt.audit import is_audit
from onnx_amp.runtimes.tensorrt.failures import RefusedError
from onnx_amp.runtimes.tensorrt.manifest import engine_for, source_hash, with_manifest
from onnx_amp.samples import Sample, Samples
from onnx_amp.text import some
from onnx_amp.validation.recording import step_feeds

_MEASURED = "validation", "prediction", "baseline", "baseline_summary", "baseline_error"


class NoSamplesError(InputError):
    """The stage cannot run without sample inputs."""


@dataclass
class Stages:
    """Each stage says whether the cache served it. One that cannot run here raises UnavailableError."""

    job: Job
    report: Report
    cache: Cache | None
    _pending: dict[Stage, Report] = field(default_factory=dict)
    """This holds what one stage measured along its way, for a later one to judge."""
    _hits: dict[str, bool] = field(default_factory=dict)
    _digests: dict[Path, str] = field(default_factory=dict)
    _rejected: ModelSource | None = None
    _were_run: list[str] = field(default_factory=list)
    """The engines of these graphs ran on a GPU."""
    needs_no_engine: bool = False
    """The model is for ONNX Runtime alone, and TensorRT has refused it."""

    def export(self) -> bool:
        path = self.job.folder.source
        self.report.export, hit = export_checked(
            self.job.recipe, path, self._user_samples, lambda: self._samples_key, self._get, _files_of
        )
        self.report.checks += self.report.export.checks
        self._list("source", path)
        return hit

    def convert(self) -> bool:
        job, samples = self.job, self._samples
        options = self._convert_options
        self._record_ingredients([job.folder.source / graph for graph in self._graphs])

        def make() -> Made:
            told = self._with_pixel_ranges(options).given
            try:
                result = convert(job.folder.source, self._model, data=samples, save_plan=job.folder.plan, **told)
            except BudgetError as error:
                with suppress(InputError):  # A folder has no one graph to trace.
                    self._rejected = error.result.model
                return Made(error.result.report)
            return Made(result.report, [*_files_of(self._model), job.folder.plan])

        depends = [self._digest(job.folder.source), options, self._named_samples_key, job.recipe.image_steps_key]
        # An entry that the emulator judged serves every machine.
        is_cacheable = job.options.runtime is Runtime.EMULATED and not job.runs_user_metric
        made, hit = self._get(Stage.CONVERT, depends if is_cacheable else None, make)
        self.report.plan, self.report.summary = made.plan, made.summary
        # A plan that was repaired on the engine is replayed, and keeps the account of its search.
        self.report.peaks, self.report.search = made.peaks, made.search or self.report.search
        self.report.quantising = made.quantising or self.report.quantising
        self.report.proof, self.report.bounds = made.proof, made.bounds
        self.report.warnings += made.warnings
        if made.validation:
            self._pending[Stage.VALIDATE] = made
        else:  # the validate stage says for itself that it did not run
            self.report.checks += [check for check in made.checks if check.name != "drift"]
        if made.passed:
            self._list("model", self._model)
        self._list("plan", job.folder.plan)
        return hit

    def validate(self) -> bool:
        """The conversion has measured its result already."""
        if not (made := self._pending.get(Stage.VALIDATE)):
            raise NoSamplesError("there are no samples to measure drift on: give --data")
        for part in _MEASURED:
            setattr(self.report, part, getattr(made, part))
        self.report.checks += made.checks
        return self._hits[Stage.CONVERT]

    def build(self) -> bool:
        options, path = BuildTable.among(self.job.options.given).given, self.job.folder.engine(self.job.precision)
        identity = builder_identity(self.job.options.flavor)
        shaped = any(map(options.get, ("shapes", "profiles", *SHAPE_RANGE)))
        inputs = (spec for graph in self._graphs for spec in input_specs(load(self.job.folder.source / graph)))
        if not (shaped or self._samples or all(map(_is_static, inputs))):
            raise NoSamplesError("a dynamic input needs a range: give --data, --shapes or --profile")
        plan = self.job.folder.plan if Stage.AUDIT in self.job.pipeline.stages else None

        def make() -> Made:
            data, most = self._shapes_to_build_for(), self.job.options.max_new_tokens
            built = build(self._model, path, data=data, max_new_tokens=most, plan=plan, **options)
            return Made(built, [file for graph in engines_of(built) for file in with_manifest(engine_for(graph, path))])

        # Every build rewrites the timing cache, so its content must not be in the key.
        keyed = {**options, "timing_cache": str(self.job.options.timing_cache)}
        depends = [self._digest(self._model), plan, keyed, identity, self._samples_key, self._rollout]
        try:
            made, hit = self._get(Stage.BUILD, depends, make)
        except RefusedError as error:
            if self.report.plan is None or self.report.plan.target.covers(Target.TENSORRT):
                raise
            self.needs_no_engine = True
            raise UnavailableError(f"the model is for ONNX Runtime, and {' '.join(str(error).split())}") from error
        self._pending[Stage.AUDIT] = made
        self.report.warnings += made.warnings
        self.report.checks += [check for check in made.checks if not is_audit(check)]
        engines = engines_of(made)
        moved = {name: _relocated(each, self._model / name, engine_for(name, path)) for name, each in engines.items()}
        set_engines(self.report, moved)
        for engine in engines.values():
            self.report.versions[engine.manifest.flavor.product] = engine.manifest.tensorrt_version
        if made.passed:
            # The folder is the run's, so these replace the last run's, which `build` takes for a user's own.
            for file in filter(is_companion, (model := Model.at(self._model)).companions):
                copy_file(file, model.place_in(path, file))
            self.report.files["engine"] = FileEntry(path=str(path), size=sum(each.size for each in engines.values()))
        return hit

    def audit(self) -> bool:
        """A listing that was read and shows nothing either way does not block: no rerun would change it."""
        if unread := [graph for graph, engine in self._engines.items() if engine.audit is None]:
            # What the other graphs show still counts.
            self.report.checks += self._pending[Stage.AUDIT].checks_that(Status.FAILED)
            which = f" for {some(unread)}" if any(unread) else ""
            raise UnavailableError(f"this TensorRT's listing of kernels was not recognised{which}")
        self.report.checks += filter(is_audit, self._pending[Stage.AUDIT].checks)
        return self._hits[Stage.BUILD]

    def validate_engine(self) -> bool:
        """A model that needs no engine runs on ONNX Runtime's CUDA provider, as it will be served."""
        machine, source = None if self.needs_no_engine else self._machine(), self.job.folder.source
        if not (samples := self._samples):
            raise NoSamplesError("there are no samples to run the engine on: give --data")
        if machine and (missing := [graph for graph in self._graphs if graph not in self._engines]):
            raise UnavailableError(
                f"it runs every graph, and {some(missing)} did not build: leave that out of the folder"
            )
        budget = BudgetTable.among({**self.job.options.given, "min_share": None}).given | self._rollout

        def make() -> Made:
            role, runtime = ("engine", Runtime.TENSORRT) if machine else ("model", Runtime.CUDA)
            return Made(validate(source, self.report.files[role].path, samples, runtime=runtime, **budget))

        depends = [self._digest(source), machine, budget, self._named_samples_key]
        made, hit = self._get(
            Stage.VALIDATE_ENGINE, depends if machine and not self.job.runs_user_metric else None, make
        )
        # The conversion ran the emulator, so the prediction need not be made again.
        self.report.prediction = self.report.prediction or self.report.validation
        self.report.validation = made.validation
        self.report.checks += [c.model_copy(update={"name": f"engine {c.name}"}) for c in made.checks]
        self.report.warnings += made.warnings
        self._were_run = list(engines_of(self.report))
        return hit

    def repair_on_engine(self) -> bool:
        """Returns whether it found a plan that the engine passes with. Every stage but the export must then rerun."""
        job, report, options, samples = self.job, self.report, self._convert_options, self._samples
        if not (report.plan and samples and self._were_run) or job.options.plan or job.options.time_limit == 0:
            return False
        search = partial(repair_on_engines, report, report.plan, samples, self._with_pixel_ranges(options))
        depends = [self._digest(job.folder.source), report.plan, options, self._machine(), self._named_samples_key]
        try:
            made, _ = self._get("repair", None if job.runs_user_metric else depends, lambda: Made(search()))
        except (InputError, UnavailableError) as error:  # The verdict stands, and must not be lost to this.
            report.checks.append(Check.not_run(REPAIR_CHECK, " ".join(str(error).split()).rstrip(".")))
            return False
        if made.plan is None:
            report.checks[:0] = made.checks  # The headline tells the first failures.
            return False
        settled = {"policy", *Policy.declared()}
        self._convert_options = {name: each for name, each in options.items() if name not in settled}
        self._convert_options["plan"] = made.plan
        report.checks, report.warnings = list(report.export.checks if report.export else ()), made.warnings
        report.search, report.quantising = made.search, made.quantising
        report.validation = report.prediction = None
        set_engines(report, {})
        self._digests.pop(self._model, None)
        del report.files["model"], report.files["engine"]
        return True

    def bench(self) -> bool:
        least, summary = self.job.pipeline.bench.min_speedup, self.report.summary
        if least > 1 and summary and summary.macs and not summary.low_macs:  # needs no GPU, so is never waived
            detail = f"no multiply-accumulate is 16-bit, and the pipeline needs a speed-up of {least:g}x"
            self.report.checks.append(Check(name="16-bit arithmetic", status=Status.FAILED, detail=detail))
            return False
        machine, source = self._machine(), self.job.folder.source

        def make() -> Made:
            timed = Report(command="bench", model=self.report.model)
            for graph, engine in self._engines.items():
                # An 8-bit engine is worth its error only if it beats the FP16 one.
                is_quantised = competes_with_fp16(engine.manifest)
                rival, kind = (dequantised(self._model / graph), "FP16") if is_quantised else (source / graph, "FP32")
                models = rival, engine_for(graph, self.report.files["engine"].path)
                for case, shapes in tuned_shapes(engine.manifest, graph).items():
                    wide, mixed = bench(models, shapes=shapes or None).timings
                    for timing in wide, mixed:
                        timing.model, timing.case = Path(timing.model).name, case
                    wide.model = "the same model in FP16" if is_quantised else wide.model
                    name = f"speed-up of {case}" if case else "speed-up"
                    detail = f"{mixed.speedup:.2f}x the {kind} engine, at least {least:g}x needed ({mixed.runtime})"
                    timed.timings += [wide, mixed]
                    timed.checks.append(Check.judged(name, mixed.speedup >= least, detail, mixed.speedup, least))
            return Made(timed)

        made, hit = self._get(Stage.BENCH, [self._digest(source), machine, least], make)
        self.report.timings = made.timings
        self.report.checks += made.checks
        return hit

    def package(self) -> bool:
        repository = self.job.folder.package
        samples = self._samples
        preprocessor = samples.preprocessor if samples else None
        files, notes = package(
            self.report, repository, were_run=self._were_run, samples=samples or (), preprocessor=preprocessor
        )
        self.report.warnings += notes
        size = sum(path.stat().st_size for path in files)
        self.report.files["package"] = FileEntry(path=str(repository), size=size)
        return False

    def diagnose(self) -> None:
        """Traces the drift through the graph. It explains a verdict, and is no part of it."""
        validation, samples = self.report.prediction or self.report.validation, self._samples
        if not (validation and samples) or validation.steps:
            return
        source, limit = self.job.folder.source, self.job.options.max_drift

        def make() -> Made:
            found = Report(command="diagnose", model=self.report.model, validation=validation)
            add_diagnosis(found, source, self._rejected or self._model, samples, max_drift=limit)
            return Made(found)

        depends = [self._digest(source), self._digest(self._model), self._named_samples_key, limit]
        made, _ = self._get("diagnose", depends if self._rejected is None else None, make)
        self.report.diagnosis = made.diagnosis
        self.report.warnings += made.warnings

    @property
    def has_labels(self) -> bool:
        return bool(self._samples and self._samples.is_labelled)

    def _with_pixel_ranges(self, options: Mapping[str, Any]) -> ConvertOptions:
        """The user's ranges come last, so that they replace the preprocessing's."""
        recipe = self.job.recipe
        ranges = recipe.input_ranges(load_driver(self.job.folder.source).inputs) if recipe.image_steps_key else []
        return ConvertOptions(input_range=ranges).updated(**options)

    def _record_ingredients(self, graphs: Sequence[Path]) -> None:
        def make() -> Made:
            return Made(Report(command="run", model="", ingredients=ingredients_of(graphs, self._samples)))

        made, _ = self._get("ingredients", [self._digest(self.job.folder.source), self._samples_key], make)
        self.report.ingredients = made.ingredients

    def _get(self, stage: str, depends: Sequence[object] | None, make: Callable[[], Made]) -> tuple[Report, bool]:
        """`depends` is None where there is no knowing all that the result depends on."""
        shows_samples = self.job.options.show_samples

        def make_for_readers() -> Made:
            made = make()  # CI uploads the cache too, so samples are hidden before a report is stored.
            return made if shows_samples else made._replace(report=hide_samples(made.report))

        if self.cache is None or depends is None:
            made, hit = make_for_readers(), False
        else:
            made, hit = self.cache.get(key(stage, *depends, shows_samples), self.job.folder.path, make_for_readers)
        self._hits[stage] = hit
        return made.report, hit

    def _digest(self, model: Path) -> str | None:
        """Several stages depend on each model, which may be gigabytes, so it is read once."""
        if self.cache and model.exists() and model not in self._digests:
            files = _files_of(model)  # in a folder, names matter too
            self._digests[model] = files_fingerprint(files, model) if model.is_dir() else source_hash(files)
        return self._digests.get(model)

    def _list(self, role: str, path: Path) -> None:
        self.report.files[role] = FileEntry(path=str(path), size=sum(file.stat().st_size for file in _files_of(path)))

    def _shapes_to_build_for(self) -> Samples | None:
        """A stream's samples lack the state, whose shapes an engine must take too."""
        if not (self._samples and self.job.options.state):
            return self._samples
        steps = step_feeds(self._samples, self.job.folder.source, self.job.options.state)
        loaders = [partial(Sample, "a step", {name: shape_only(feed) for name, feed in step.items()}) for step in steps]
        return Samples(loaders, self._samples.description)

    def _machine(self) -> list[object]:
        """Identifies the engines, and what they would run on."""
        engines = {graph: engine.manifest.engine_sha256 for graph, engine in self._engines.items()}
        if reason := devices.no_gpu():
            raise UnavailableError(reason)
        return [engines, self.job.options.plugins, devices.gpus()[0].name, devices.driver_version()]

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
        job, graphs = self.job, [self.job.folder.source / graph for graph in self._graphs]
        options = ConvertOptions.among({**job.options.given, "data": None, "save_plan": None}).given
        return {**options, **options_for_package(job.pipeline, job.options, graphs)}

    @cached_property
    def _graphs(self) -> list[str]:
        return list(Model.at(self.job.folder.source).graphs)

    @cached_property
    def _user_samples(self) -> UserSamples | None:
        job = self.job
        return UserSamples(job.options.data, job.recipe, job.options.state) if job.has_samples else None

    @property
    def _samples(self) -> Samples | None:
        return self._user_samples.of(self.job.folder.source) if self._user_samples else None

    @cached_property
    def _samples_key(self) -> object:
        return samples_key(self._samples) if self._samples and self.cache else None

    @cached_property
    def _named_samples_key(self) -> object:
        """A verdict names its samples, so it depends on their names too. An engine does not."""
        return [self._samples_key, sample_names(self._samples)] if self._samples and self.cache else None


def _files_of(model: Path) -> list[Path]:
    return files_in(model) if model.is_dir() else list(filter(Path.exists, with_data(model)))


def _is_static(spec: TensorSpec) -> bool:
    return spec.has_default or (spec.shape is not None and all(isinstance(dim, int) for dim in spec.shape))


def _relocated(engine: Engine, model: Path, path: Path) -> Engine:
    """A cached engine may have been built in another folder."""
    paths = {"--onnx": model, "--saveEngine": path}
    words = [
        f"{flag}={paths[flag]}" if (flag := word.partition("=")[0]) in paths else word
        for word in shlex.split(engine.trtexec)
    ]
    return engine.model_copy(update={"trtexec": shlex.join(words)})
