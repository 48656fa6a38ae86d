"""Finds the parts of an error's message that onnx_amp did not write, since any of them may quote a sample."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from onnx_amp.errors import OnnxAmpError, UnavailableError

_LEAST_EXCERPT = 12  # A match of fewer characters is chance.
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
    """Yields the error and then its causes.

    It stops at a missing package or device, which has nothing to do with the samples.
    """
    while error is not None and not isinstance(error, UnavailableError):
        yield error
        error = error.__cause__


def _excerpts(text: str, message: str) -> Iterator[str]:
    """Yields the pieces of `text` that the message repeats: whole lines, or the longest match within a line."""
    for line in filter(None, (line.strip().rstrip(".: ") for line in text.splitlines())):
        if line in message:
            yield line
        else:
            matcher = SequenceMatcher(None, message, line[:_MOST_SEARCHED], autojunk=False)
            start, _, size = matcher.find_longest_match()
            if size >= _LEAST_EXCERPT:
                yield message[start : start + size]
