"""The errors that a user can act on, each with its exit status."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any, ClassVar

CRASH_STATUS = 70  # EX_SOFTWARE: a crash must not look like a verdict


class OnnxAmpError(Exception):
    """Base of the errors whose message is all that the user needs."""

    exit_status: ClassVar[int]
    quoted: Sequence[str] = ()
    """The passages of the message that come from the user's samples, and are not in quotation marks."""


class BudgetError(OnnxAmpError):
    """No conversion met the budget. `result` holds the best one found; no model was written."""

    exit_status = 1

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class InputError(OnnxAmpError, ValueError):
    """A model, a file or an option is wrong."""

    exit_status = 2


class ShapeError(InputError):
    """An input's shape is outside what a model declares, or outside an engine's profiles."""


class UnavailableError(OnnxAmpError, RuntimeError):
    """A required package, runtime or device is missing."""

    exit_status = 3


class OnnxAmpWarning(UserWarning):
    """Something that the user should know, although the work was done."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(
            f"This needs {module}, which cannot be imported ({error}). Install the '{extra}' extra: onnx_amp[{extra}]."
        ) from error


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    """Reads the versions from metadata, since importing some packages takes longer than a cached run."""
    from importlib import metadata

    versions = {}
    for name in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def near_names(name: str, known: Iterable[str]) -> str:
    """Returns a sentence, with a leading space, that suggests similar names. It is empty when there are none."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=3, cutoff=0.5)
    return f" Did you mean {', '.join(repr(by_folded[match]) for match in matches)}?" if matches else ""
