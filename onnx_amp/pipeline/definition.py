"""Reads a pipeline file, which says which stages run, which may be missed, and the gates' limits."""

import os
from enum import StrEnum
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from onnx_amp.errors import InputError, near_names
from onnx_amp.files import StrPath, read_toml
from onnx_amp.options.declared import BudgetTable
from onnx_amp.options.documents import WRITES_OPTIONS, UserModel, parse_document, reads_options


class Stage(StrEnum):
    """Lists the stages in the order that they run, whatever their order in a file."""

    EXPORT = "export"
    CONVERT = "convert"
    VALIDATE = "validate"
    BUILD = "build"
    AUDIT = "audit"
    VALIDATE_ENGINE = "validate-engine"
    BENCH = "bench"
    PACKAGE = "package"


_NEEDS = {
    Stage.AUDIT: [Stage.BUILD],
    Stage.VALIDATE_ENGINE: [Stage.VALIDATE, Stage.BUILD],
    Stage.BENCH: [Stage.BUILD],
    Stage.PACKAGE: [Stage.VALIDATE],
}
_ALWAYS = Stage.EXPORT, Stage.CONVERT

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
Fraction = Annotated[Amount, Field(le=1)]


class SpeedGate(UserModel):
    min_speedup: Amount = 1.0


class Margins(UserModel):
    """Says how much worse than an earlier run a figure may be before it is a regression."""

    score: Fraction = 0.001
    """This is an absolute loss in a labelled metric. A larger one must also be beyond the metric's noise."""
    drift: Amount = 0.25
    drift_floor: Fraction = 0.25
    """A drift below this share of its budget is never a regression."""
    share: Fraction = 0.01
    """This margin is absolute. Those on drift, kernels and latency are relative."""
    kernels: Amount = 0.05
    latency: Amount = 0.10


class Pipeline(UserModel):
    version: Literal[1] = 1
    stages: list[Stage]
    optional: list[Stage] = Field(default_factory=list)
    reports: list[Literal["html", "junit", "markdown"]] = Field(default_factory=list)
    budget: Annotated[BudgetTable, reads_options(BudgetTable), WRITES_OPTIONS] = BudgetTable()
    """These limits apply where the command line and the recipe give none."""
    bench: SpeedGate = Field(default_factory=SpeedGate)
    regression: Margins = Field(default_factory=Margins)

    @model_validator(mode="after")
    def _stages_fit_together(self) -> Self:
        for stage in _ALWAYS:
            if stage not in self.stages or stage in self.optional:
                raise ValueError(f"'stages' must include '{stage}', and it cannot be optional")
        for stage in self.stages:
            if missing := [needed for needed in _NEEDS.get(stage, []) if needed not in self.stages]:
                raise ValueError(f"the stage '{stage}' needs '{missing[0]}' in 'stages' too")
        if unlisted := [stage for stage in self.optional if stage not in self.stages]:
            raise ValueError(f"'{unlisted[0]}' is in 'optional' but not in 'stages'")
        if Stage.PACKAGE in self.stages and Stage.VALIDATE in self.optional:
            raise ValueError("'validate' cannot be optional in a pipeline that packages")
        # A gate that was tuned and then left out of the list would be believed in, and never applied.
        if "bench" in self.model_fields_set and Stage.BENCH not in self.stages:
            raise ValueError("there is a [bench] table, but 'bench' is not in 'stages'")
        return self


def find_pipeline(name: StrPath) -> Path:
    """Returns a pipeline's file. It tries `name` as a path, then ./pipelines/NAME.toml, then the bundled pipelines."""
    if os.path.isfile(name):
        return Path(name)
    folders = Path(str(files("onnx_amp.pipelines"))), Path("pipelines")
    known = {path.stem: path for folder in folders for path in folder.glob("[!.]*.toml")}
    if str(name) not in known:
        raise InputError(
            f"There is no pipeline '{name}'.{near_names(str(name), known)} "
            f"Give a TOML file, or one of: {', '.join(sorted(known))}."
        )
    return known[str(name)]


def load_pipeline(path: StrPath) -> Pipeline:
    return parse_document(Pipeline, read_toml(path), path)
