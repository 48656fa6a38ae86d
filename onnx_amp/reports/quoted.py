"""Finds the parts of an error's message that onnx_amp did not write, since any of them may quote a sample."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from onnx_amp.errors import OnnxAmpError, UnavailableError

_LEAST_EXCERPT = 12  # characters. A shorter match is chance.
_MOST_SEARCHED = 2000


def quoted_passages(message: str, error: BaseException) -> list[str]:
    """Returns the passages of `message` that come from the user's data, the user's code or a library."""
    passages: list[str] = []
    for each in _causes(error):
        if isinstance(each, OnnxAmpError):
            passages += each.quoted
        elif not (isinstance(each, OSError) and each.errno):  # The system's own words hold no sample.
            passages += _excerpts(str(each), message)
    return passages


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """A missing package or device has nothing to do with the samples, so its causes are left out."""
    while error is not None and not isinstance(error, UnavailableError):
        yield error
        error = error.__cause__


def _excerpts(text: str, message: str) -> Iterator[str]:
    """A message may hold all of the text, some of its lines, or a part of one."""
    for line in filter(None, (line.strip().rstrip(".: ") for line in text.splitlines())):
        if line in message:
            yield line
        else:
            matcher = SequenceMatcher(None, message, line[:_MOST_SEARCHED], autojunk=False)
            start, _, size = matcher.find_longest_match()
            if size >= _LEAST_EXCERPT:
                yield message[start : start + size]
