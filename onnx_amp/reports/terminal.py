"""Prints a report, with section titles down the left."""

from rich import table
from rich.console import Console, RenderableType
from rich.text import Text

from onnx_amp.checks import Status
from onnx_amp.reports.headline import headline
from onnx_amp.reports.outline import has_closing_table, sections
from onnx_amp.reports.report import Report, Verdict
from onnx_amp.reports.section import Block, Cell, ShellLine, Table
from onnx_amp.text import visible

_GUTTER = 11
_WIDEST = 132
_LOG_WIDTH = 100_000
_COLOURS: dict[Status | Verdict, str] = {
    Status.PASSED: "green",
    Status.FAILED: "red",
    Status.NOT_RUN: "yellow",
    Verdict.BLOCKED: "red",
    Verdict.UNCHECKED: "yellow",
}


def show(report: Report, console: Console | None = None, *, verbose: bool = False) -> None:
    """Prints the verdict and then the closing table.

    A full listing is longer than the screen, so there the verdict comes last.
    """
    console = console or Console()
    in_full = verbose or not has_closing_table(report)
    # A log has no width, and a path that is folded there cannot be searched for or pasted.
    console.width = min(console.width, _WIDEST) if console.is_terminal else _LOG_WIDTH
    parts = [(Text(each.title.ljust(_GUTTER), style="bold"), each.blocks) for each in sections(report, in_full=in_full)]
    if verdict := headline(report):
        word = Text(f"{verdict.word.upper()}  ", style=f"bold {_COLOURS[report.verdict]}")
        top = word, [verdict.sentence]
        gap = Text(), [" "]
        parts = [*parts, gap, top] if in_full else [top, gap, *parts]
    for title, blocks in parts:
        for index, line in enumerate(line for block in blocks for line in _lines(block, console, len(title))):
            row = Text.assemble(" " * len(title) if index else title, line)
            row.rstrip()
            console.print(row, soft_wrap=True)


def _lines(block: Block, console: Console, indent: int) -> list[Text]:
    if isinstance(block, ShellLine):
        return [Text(visible(block.line), style="dim")]
    renderable: RenderableType = _grid(block) if isinstance(block, Table) else _text(block)
    lines = console.render_lines(renderable, console.options.update_width(max(console.width - indent, 20)), pad=False)
    return [Text.assemble(*((piece.text, piece.style or "") for piece in line)) for line in lines]


def _grid(content: Table) -> table.Table:
    grid = table.Table(
        box=None, show_header=not content.self_evident, header_style="dim", pad_edge=False, padding=(0, 1)
    )
    for index, name in enumerate(content.columns):
        grid.add_column(_text(name), justify="right" if index in content.figures else "left", overflow="fold")
    for row in content.rows:
        grid.add_row(*map(_text, row))
    return grid


def _text(cell: Cell) -> Text:
    """Returns the cell as a Text, which rich never reads as markup."""
    return Text(visible(str(cell)), style=_COLOURS[cell] if isinstance(cell, Status) else "")
