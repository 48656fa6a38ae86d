"""One self-contained web page."""

from html import escape

from onnx_amp.reports.markdown import to_markdown
from onnx_amp.reports.report import Report


def to_html(report: Report) -> str:
    return f"<!doctype html><meta charset=utf-8><pre>{escape(to_markdown(report))}</pre>"
