"""The unit of every verdict."""

from enum import StrEnum
from typing import Self

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json


class Record(BaseModel):
    """Base of all that is stored in a report. Infinite and NaN figures survive JSON, as strings."""

    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True)

    def to_json(self) -> str:
        """Returns the record as JSON.

        A file name that is not UTF-8 is spelt with backslashes, since JSON cannot hold it.
        """
        return to_json(_spelt(self.model_dump()), indent=2, inf_nan_mode="strings").decode() + "\n"


def _spelt(content: object) -> object:
    if isinstance(content, dict):
        return {_spelt(key): _spelt(value) for key, value in content.items()}
    if isinstance(content, list):
        return list(map(_spelt, content))
    return content.encode(errors="backslashreplace").decode() if isinstance(content, str) else content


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

    @classmethod
    def judged(
        cls, name: str, within: bool, detail: str, value: float | None = None, limit: float | None = None
    ) -> Self:
        status = Status.PASSED if within else Status.FAILED
        return cls(name=name, status=status, detail=detail, value=value, limit=limit)

    @classmethod
    def not_run(cls, name: str, reason: str) -> Self:
        return cls(name=name, status=Status.NOT_RUN, detail=reason)
