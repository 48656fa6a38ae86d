"""The unit of every verdict."""

from enum import StrEnum

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Base of all that is stored in a report. Infinite and NaN figures survive JSON, as strings."""

    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True)


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not run"


class Check(Record):
    """One thing that was, or could not be, verified."""

    name: str
    status: Status
    detail: str
    """The figure against its limit and the runtime that measured it, or why the check was not run."""
    value: float | None = None
    limit: float | None = None
