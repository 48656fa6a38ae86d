"""What a run was asked to do: a recipe and a pipeline, with the caller's overrides on top."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx_amp.accuracy.samples import Data
from onnx_amp.exporters.sources import OnnxSource, ScriptSource, Source
from onnx_amp.plan import Plan
from onnx_amp.planning.policy import Policy
from onnx_amp.precision import Precision
from onnx_amp.workflow.out_folder import OutFolder
from onnx_amp.workflow.pipeline import Pipeline
from onnx_amp.workflow.recipe_file import RecipeFile
from onnx_amp.workflow.recipes import Recipe


@dataclass(frozen=True)
class Job:
    file: RecipeFile
    pipeline: Pipeline
    folder: OutFolder
    data: Data | None
    chosen_precision: Precision | None
    chosen_budget: dict[str, Any]
    allow_emulated: bool

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(self.file)

    @cached_property
    def budget(self) -> dict[str, Any]:
        """The caller's limits win over the recipe's, and those over the pipeline's. Metrics add up, so
        that asking for one more never drops a gate."""
        layers = (
            self.pipeline.budget.model_dump(exclude_none=True),
            self.recipe.budget_options,
            self.chosen_budget,
        )
        budget = {name: value for layer in layers for name, value in layer.items()}
        if metrics := [metric for layer in layers for metric in _listed(layer.get("metric"))]:
            budget["metric"] = [metric for index, metric in enumerate(metrics) if metric not in metrics[:index]]
        return budget

    def convert_options(self, *, has_samples: bool) -> dict[str, Any]:
        """With no samples a default budget lapses, but one that the caller gave is left to be refused."""
        lapsed = set() if has_samples else {"max_drift", "metric"} - self.chosen_budget.keys()
        budget = {name: value for name, value in self.budget.items() if name not in lapsed}
        precision = {"precision": self.chosen_precision} if self.chosen_precision else {}
        return self.recipe.convert_options | precision | budget

    @cached_property
    def precision(self) -> Precision:
        """Needed before the conversion, since it names the files."""
        options = self.convert_options(has_samples=False)
        policy = Policy.assemble(options.get("policy"), precision=options.get("precision"))
        return (policy.replaying(Plan.load(options["plan"])) if "plan" in options else policy).precision

    @property
    def runs_user_metric(self) -> bool:
        """Which may read anything, so that its results cannot be cached."""
        return any(not isinstance(metric, str) or ".py" in metric for metric in self.budget.get("metric", []))

    @property
    def export_is_cacheable(self) -> bool:
        """Copying an ONNX model is as quick as a hit, and a script must say what it reads."""
        if isinstance(self._source, ScriptSource):
            return bool(self.file.content.depends_on)
        return not isinstance(self._source, OnnxSource)

    @cached_property
    def _source(self) -> Source:
        return self.file.source()


def _listed(metric: object) -> list[object]:
    if metric is None:
        return []
    return list(metric) if isinstance(metric, list | tuple) else [metric]
