"""Lets long work report progress without knowing whether anyone is watching."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Advance = Callable[[float], None]
Display = Callable[[str, float | None], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("progress_display", default=None)


@contextmanager
def shown_on(display: Display | None) -> Iterator[None]:
    """Sends the tasks that start in this block to `display`. None hides them."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def task(description: str, total: float | None = None) -> AbstractContextManager[Advance]:
    """Starts a piece of work. The context's value is called with each amount done."""
    display = _display.get()
    return display(description, total) if display else nullcontext(lambda amount: None)


def track(items: Iterable[T], description: str) -> Iterator[T]:
    with task(description, len(items) if isinstance(items, Sized) else None) as advance:
        for item in items:
            yield item
            advance(1)
