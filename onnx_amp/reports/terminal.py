"""Prints the closing table, with section titles down the left and the verdict last, where the eye lands."""

from rich import table
from rich.console import Console, RenderableType
from rich.text import Text

from onnx_amp.checks import Status
from onnx_amp.reports.headline import headline
from onnx_amp.reports.outline import sections
from onnx_amp.reports.report import Report, Verdict
from onnx_amp.reports.section import Block, Cell, ShellLine, Table
from onnx_amp.text import visible

_GUTTER = 11
_WIDEST = 132
_COLOURS: dict[Status | Verdict, str] = {
    Status.PASSED: "green",
    Status.FAILED: "red",
    Status.NOT_RUN: "yellow",
    Verdict.BLOCKED: "red",
    Verdict.UNCHECKED: "yellow",
}


def show(report: Report, console: Console | None = None) -> None:
    console = console or Console()
    # A log has no width, and a path that is folded there cannot be searched for or pasted.
    width = min(console.width, _WIDEST) if console.is_terminal else 1000
    console.width = width
    for section in sections(report):
        title = Text(section.title.ljust(_GUTTER), style="bold")
        for block in section.blocks:
            for line in _lines(block, console, width - _GUTTER):
                line.rstrip()
                console.print(Text.assemble(title, line), soft_wrap=True)
                title = Text(" " * _GUTTER)
    if verdict := headline(report):
        word = Text(verdict.word.upper(), style=f"bold {_COLOURS[report.verdict]}")
        console.print(Text.assemble("\n", word, "  ", visible(verdict.sentence)), soft_wrap=True)


def _lines(block: Block, console: Console, width: int) -> list[Text]:
    if isinstance(block, ShellLine):
        return [Text(visible(block.line), style="dim")]
    renderable: RenderableType = _grid(block) if isinstance(block, Table) else _text(block)
    lines = console.render_lines(renderable, console.options.update_width(max(width, 20)), pad=False)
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
