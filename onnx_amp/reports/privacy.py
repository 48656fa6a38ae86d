"""Takes the content of the user's samples out of a report, for readers who may not see them."""

import re

from onnx_amp.reports.report import Report
from onnx_amp.reports.strings import map_strings

_QUOTED = r"""(?<!\w)(?P<quote>['"])(?P<text>(?:\\.|(?!(?P=quote)).)*)(?P=quote)(?!\w)"""
_STRING_OUTPUT = re.compile(f"class {_QUOTED} of ")  # A model that gives strings may repeat its input.
_SPARE_KEYS = re.compile("(?<=^Ignored, as the model has no such input: ).+", re.DOTALL)  # A key may be a text.
_HIDDEN = "[hidden]"
_LONGEST_SHORT_PASSAGE = 8


def hide_samples(report: Report) -> Report:
    """Removes pictures, boxes, masks and words, and returns the report. The samples' names and all figures stay.

    The report's parts are replaced and never changed, so pass a shallow copy to keep the original whole.
    """
    for part in "validation", "prediction", "baseline", "checks", "warnings":
        setattr(report, part, map_strings(_without_string_outputs, getattr(report, part)))
    for validation in report.validation, report.prediction, report.baseline:
        if validation and validation.task:
            validation.task.examples = []
    if report.stop:
        message = _without_passages(report.stop.message, report.stop.quoted)
        report.stop = report.stop.model_copy(update={"message": _without_quotations(message, report)})
    return report


def _without_string_outputs(text: str) -> str:
    return _SPARE_KEYS.sub(f"{_HIDDEN}.", _STRING_OUTPUT.sub(f"class {_HIDDEN} of ", text))


def _without_passages(message: str, passages: list[str]) -> str:
    """Hides each of the passages in the message.

    A short passage, such as the key "a", is hidden only where it is a word by itself.
    """
    patterns = [
        re.escape(each) if len(each) > _LONGEST_SHORT_PASSAGE else rf"(?<!\w){re.escape(each)}(?!\w)"
        for each in sorted(filter(None, passages), key=len, reverse=True)
        if each in message
    ]
    return re.sub("|".join(patterns), _HIDDEN, message) if patterns else message


def _without_quotations(message: str, report: Report) -> str:
    """Hides what an error quotes, which may be a row that it could not read.

    Only the names of stages, inputs and outputs are kept.
    """
    specs = [*report.export.inputs, *report.export.outputs] if report.export else []
    names = {*(stage.name for stage in report.stages), *(spec.rpartition(": ")[0] for spec in specs)}
    return re.sub(_QUOTED, lambda found: found[0] if found["text"] in names else _HIDDEN, message)
