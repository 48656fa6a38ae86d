"""Writes the report for a pull request or a job summary, with the verdict first."""

import re
from collections.abc import Iterable

from onnx_amp.checks import Status
from onnx_amp.reports.headline import headline
from onnx_amp.reports.outline import sections
from onnx_amp.reports.report import Report, Verdict
from onnx_amp.reports.section import Block, Cell, ShellLine, Table
from onnx_amp.text import visible

_MARKS: dict[Status | Verdict, str] = {
    Status.PASSED: "✅",
    Status.FAILED: "❌",
    Status.NOT_RUN: "⚪",
    Verdict.BLOCKED: "⛔",
    Verdict.UNCHECKED: "⚪",
}
# This finds inline markup, and what would start a block or a bare link. An underscore inside a word is inert.
_MARKUP = re.compile(r"[\\`*\[\]|~#$@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )|:(?=//)|(?<=www)\.")
_LEADING_SECTIONS = "Checks", "Warnings", "Gained", "Cost", "Next"
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def to_markdown(report: Report) -> str:
    parts = [f"## {_escape(report.model or report.command)}"]
    if verdict := headline(report):
        parts.append(f"{_MARKS[report.verdict]} **{verdict.word}.** {_escape(verdict.sentence)}")
    for section in sorted(sections(report), key=lambda section: section.title not in _LEADING_SECTIONS):
        parts += [f"### {section.title}", *map(_block, section.blocks)]
    return "\n\n".join(parts) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, ShellLine):
        return f"    {visible(block.line)}"  # An indented block has no fence for a name to close.
    if isinstance(block, Table):
        rule = ("---:" if index in block.figures else "---" for index in range(len(block.columns)))
        rows = (_row(map(_cell, row)) for row in block.rows)
        return "\n".join([_row(map(_escape, block.columns)), _row(rule), *rows])
    return _escape(block)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(cell: Cell) -> str:
    return f"{_MARKS[cell]} {cell}" if isinstance(cell, Status) else _escape(cell)


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", visible(text).strip()).translate(_ENTITIES)
