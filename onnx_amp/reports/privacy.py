"""Takes the content of the user's samples out of a report, for readers who may not see them."""

import re
from typing import Any, TypeVar

from onnx_amp.checks import Record
from onnx_amp.reports.report import Report

_QUOTED = r"""(?<!\w)(?P<quote>['"])(?P<text>(?:\\.|(?!(?P=quote)).)*)(?P=quote)(?!\w)"""
_STRING_OUTPUT = re.compile(f"class {_QUOTED} of ")  # A model that gives strings may repeat its input.
_SPARE_KEYS = re.compile("(?<=^Ignored, as the model has no such input: ).+", re.DOTALL)  # A key may be a text.
_HIDDEN = "[hidden]"
_SHORT = 8

R = TypeVar("R", bound=Record)


def hide_samples(report: Report) -> Report:
    """Removes pictures, boxes, masks and words, and returns the report. The samples' names and all figures stay.

    It replaces the report's parts and changes none of them, so a shallow copy keeps an original whole.
    """
    for part in "validation", "prediction", "baseline":
        if validation := getattr(report, part):
            setattr(report, part, validation := _without_strings(validation))
            if validation.task:
                validation.task.examples = []
    report.checks, report.warnings = list(map(_without_strings, report.checks)), _masked(report.warnings)
    if report.stop:
        message = _without_passages(report.stop.message, report.stop.quoted)
        report.stop = report.stop.model_copy(update={"message": _without_quotations(message, report)})
    return report


def _without_strings(record: R) -> R:
    return record.model_validate(_masked(record.model_dump()))


def _masked(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _masked(value) for key, value in content.items()}
    if isinstance(content, list):
        return list(map(_masked, content))
    if isinstance(content, str):
        return _SPARE_KEYS.sub(f"{_HIDDEN}.", _STRING_OUTPUT.sub(f"class {_HIDDEN} of ", content))
    return content


def _without_passages(message: str, passages: list[str]) -> str:
    """A short passage, such as the key "a", is hidden only where it is a word by itself."""
    patterns = [
        re.escape(each) if len(each) > _SHORT else rf"(?<!\w){re.escape(each)}(?!\w)"
        for each in sorted(filter(None, passages), key=len, reverse=True)
        if each in message
    ]
    return re.sub("|".join(patterns), _HIDDEN, message) if patterns else message


def _without_quotations(message: str, report: Report) -> str:
    """An error may quote the row that it could not read. Only the names of stages, inputs and outputs are kept."""
    ends = [*report.export.inputs, *report.export.outputs] if report.export else []
    names = {*(stage.name for stage in report.stages), *(end.rpartition(": ")[0] for end in ends)}
    return re.sub(_QUOTED, lambda found: found[0] if found["text"] in names else _HIDDEN, message)
