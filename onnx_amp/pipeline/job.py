"""What a run was asked to do: a pipeline, a recipe over it, and the caller's options over both."""

from contextlib import suppress

from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.execution.runners import choose_runner
from onnx_amp.files import StrPath
from onnx_amp.operations.convert import check_convert_options
from onnx_amp.options.choices import Target
from onnx_amp.options.declared import ConvertOptions, RunOptions
from onnx_amp.options.scripts import SCRIPT_IN_METRIC
from onnx_amp.pipeline.definition import Stage, find_pipeline, load_pipeline
from onnx_amp.pipeline.out_folder import OutFolder
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.pipeline.regression import load_earlier
from onnx_amp.runtimes.tensorrt import library
from onnx_amp.runtimes.tensorrt.settings import refuse_ignored, settings_from
from onnx_amp.samples import require_data

SHAPE_RANGE = "min_shapes", "opt_shapes", "max_shapes"


def _replaced_ranges(asked: RunOptions) -> list[str]:
    """A recipe's profiles would outrank the caller's shapes, so those replace them."""
    has_shapes = any(name in asked.given for name in ("shapes", *SHAPE_RANGE))
    return [*(SHAPE_RANGE if asked.shapes else ()), *(["profiles"] if has_shapes else [])]


class Job:
    """Making one checks every option, so that no mistake waits for minutes of export."""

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
        self.has_samples = validates and (asked.data is not None or self.recipe.data is not None)

        from_files = RunOptions(**self.pipeline.budget.given).updated(**self.recipe.options.given)
        # With no samples a file's budget lapses, while one that the caller gave is left to be refused.
        lapsed = [*(() if self.has_samples else ConvertOptions.NEED_SAMPLES), *_replaced_ranges(asked)]
        kept = {name: value for name, value in from_files.given.items() if name not in lapsed}
        self.options = RunOptions(**kept).updated(**asked.given)

        policy, _, _ = check_convert_options(ConvertOptions.among(self.options.given), has_samples=self.has_samples)
        self.precision = policy.precision
        runner = choose_runner(self.options.runtime, target=policy.target) if self.has_samples else None
        settings = settings_from(self.options)
        with suppress(UnavailableError):  # the build stage says so
            refuse_ignored(flavor := library.choose(self.options.flavor), settings)
            if runner and runner.only_for is Target.TENSORRT:
                library.bind(flavor)  # the search must run the engine's flavour: a process has only one
        self.earlier = load_earlier(self.options.compare) if self.options.compare else None
        if self.earlier and not self.earlier.passed:
            raise InputError(
                f"{self.options.compare} is no baseline for --compare, since its verdict is '{self.earlier.verdict}'. "
                "Give the report of the last release that passed."
            )

    @property
    def runs_user_metric(self) -> bool:
        """A user's metric may read anything, so its results cannot be cached."""
        return any(not isinstance(metric, str) or SCRIPT_IN_METRIC.search(metric) for metric in self.options.metric)
