"""Shows what changed since the report that was given to --compare."""

from collections.abc import Iterator

from onnx_amp.reports.release import PartChange, ShownValue
from onnx_amp.reports.report import Report
from onnx_amp.reports.section import Block, Table, abridged
from onnx_amp.text import counted

_FIGURES_SHOWN = 24
_STATES = {True: "changed", False: "the same", None: "not recorded in both reports"}


def since_earlier(report: Report, *, every_figure: bool = False) -> Iterator[Block]:
    """Yields which ingredients changed since the earlier run, and the two runs' figures side by side."""
    if not (changes := report.changes):
        return
    yield Table(("Part", "Since the earlier run"), list(map(_part_row, changes.parts)), self_evident=True)
    rows = [(figure.name, _text(figure.earlier), _text(figure.now)) for figure in changes.figures]
    if rows:
        yield from abridged(
            Table(("Figure", "Earlier", "Now"), rows, figures=(1, 2)),
            len(rows) if every_figure else _FIGURES_SHOWN,
            lambda hidden: f"The JSON and HTML reports have {counted(hidden, 'more figure')}.",
        )


def changed_parts(report: Report) -> Iterator[Block]:
    """Yields the parts that are not known to be the same as in the earlier run."""
    if report.changes:
        parts = [" ".join(_part_row(part)) for part in report.changes.parts if part.changed is not False]
        yield f"Since the earlier run: {'; '.join(parts) or 'nothing that went into it changed'}."


def _part_row(part: PartChange) -> tuple[str, str]:
    return part.name, ": ".join(filter(None, (_STATES[part.changed], part.detail)))


def _text(amount: ShownValue | None) -> str:
    return amount.text if amount else "none"
