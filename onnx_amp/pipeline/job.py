"""Holds what a run was asked to do: a pipeline, a recipe over it, and the caller's options over both."""

from contextlib import suppress

from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.execution.runners import choose_runner
from onnx_amp.files import StrPath
from onnx_amp.operations.convert_options import check_convert_options
from onnx_amp.operations.export_samples import UserSamples
from onnx_amp.options.choices import Target
from onnx_amp.options.declared import ConvertOptions, RunOptions
from onnx_amp.options.scripts import SCRIPT_IN_METRIC
from onnx_amp.pipeline.definition import Stage, find_pipeline, load_pipeline
from onnx_amp.pipeline.out_folder import OutFolder
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.pipeline.regression import load_earlier
from onnx_amp.runtimes.tensorrt import library
from onnx_amp.runtimes.tensorrt.settings import refuse_ignored, settings_from
from onnx_amp.samples.sample import Samples
from onnx_amp.samples.sources import require_data

SHAPE_RANGE = "min_shapes", "opt_shapes", "max_shapes"


class Job:
    """Holds a run's checked settings. All are checked at once, so that no mistake waits for minutes of export."""

    def __init__(self, model: StrPath, asked: RunOptions, folder: OutFolder) -> None:
        self.folder = folder
        self.recipe = load_recipe(model)
        self.pipeline = load_pipeline(find_pipeline(asked.pipeline))
        validates = Stage.VALIDATE in self.pipeline.stages
        if asked.data is not None and not validates:
            raise InputError(
                f"The pipeline {asked.pipeline} has no 'validate' stage, so it takes no samples. "
                "Leave out --data, or add that stage."
            )
        require_data(asked.data)
        has_samples = validates and (asked.data is not None or self.recipe.data is not None)
        self.options = self._merged_options(asked, has_samples=has_samples)
        self.user_samples = UserSamples(self.options.data, self.recipe, self.options.state) if has_samples else None

        policy, _, _ = check_convert_options(ConvertOptions.among(self.options.given), has_samples=has_samples)
        self.precision = policy.precision
        runner = choose_runner(self.options.runtime, target=policy.target) if has_samples else None
        settings = settings_from(self.options)
        with suppress(UnavailableError):  # The build stage reports that.
            flavor = library.choose(self.options.flavor)
            refuse_ignored(flavor, settings)
            if runner and runner.only_for is Target.TENSORRT:
                library.bind(flavor)  # A process loads only one flavour, and the search must use the engine's.
        self.earlier = load_earlier(self.options.compare) if self.options.compare else None

    def _merged_options(self, asked: RunOptions, *, has_samples: bool) -> RunOptions:
        """Returns the pipeline's budget, with the recipe's options over it and the caller's over both."""
        from_files = RunOptions(**self.pipeline.budget.given).updated(**self.recipe.options.given)
        # With no samples a file's budget lapses, while one that the caller gave is left to be refused.
        lapsed = set[str]() if has_samples else set(ConvertOptions.NEED_SAMPLES)
        # A recipe's ranges and profiles would outrank the caller's shapes.
        if asked.shapes:
            lapsed.update(SHAPE_RANGE)
        if any(name in asked.given for name in ("shapes", *SHAPE_RANGE)):
            lapsed.add("profiles")
        kept = {name: value for name, value in from_files.given.items() if name not in lapsed}
        return RunOptions(**kept).updated(**asked.given)

    @property
    def samples(self) -> Samples | None:
        """Returns the samples. They are opened for the exported model, so the export stage must have run."""
        return self.user_samples.of(self.folder.source) if self.user_samples else None

    @property
    def runs_user_metric(self) -> bool:
        """Returns whether a metric is the user's code. That may read anything, so its results cannot be cached."""
        return any(not isinstance(metric, str) or SCRIPT_IN_METRIC.search(metric) for metric in self.options.metric)
