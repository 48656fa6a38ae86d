"""Writes one self-contained web page, whose size on screen does not grow with the graph."""

import base64
import hashlib
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import jinja2

from onnx_amp.checks import Status
from onnx_amp.formats.plan import Plan
from onnx_amp.options.choices import Precision
from onnx_amp.reports import accuracy_sections, change_sections, charts, model_sections, outline, runtime_sections
from onnx_amp.reports.box_tags import box_tags
from onnx_amp.reports.headline import headline
from onnx_amp.reports.report import Report
from onnx_amp.reports.section import ShellLine, Table
from onnx_amp.reports.tiles import tiles
from onnx_amp.text import counted, number, percent, size, visible


def to_html(report: Report) -> str:
    assets = files(__package__)
    script = assets.joinpath("page.js").read_text(encoding="utf-8")
    precision = report.summary.precision if report.summary else Precision.FP16
    depth = report.diagnosis.depth if report.diagnosis else []
    limit = report.validation.drift_limit if report.validation else None
    steps = report.validation.steps if report.validation else []
    has_ranges = report.peaks or report.bounds
    return (
        _environment()
        .get_template("page.html.j2")
        .render(
            report=report,
            version=report.versions.get("onnx_amp") or version("onnx_amp"),
            headline=headline(report),
            tiles=list(tiles(report)),
            ops=_op_rows(report),
            nodes=_node_rows(report.plan) if report.plan else None,
            drift_chart=charts.drift_chart(depth, limit) if depth else None,
            step_chart=charts.step_chart(steps, limit) if steps else None,
            range_chart=charts.range_chart(report.peaks, report.bounds, precision) if has_ranges else None,
            style=assets.joinpath("page.css").read_text(encoding="utf-8"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters.update(counted=counted, percent=percent, size=size, number=number)
    environment.tests.update(
        table=lambda block: isinstance(block, Table),
        command=lambda block: isinstance(block, ShellLine),
        status=lambda cell: isinstance(cell, Status),
    )
    environment.globals.update(
        accuracy=accuracy_sections,
        change=change_sections,
        model=model_sections,
        runtime=runtime_sections,
        outline=outline,
        frame=charts,
        box_tags=box_tags,
    )
    return environment


def _op_rows(report: Report) -> list[tuple[str, int, int]]:
    """Returns each op type with its counts in 16 bits or fewer and in FP32, commonest first. Casts are neither."""
    ops = report.summary.ops if report.summary else {}
    rows = [(op, nodes.low, nodes.fp32) for op, nodes in ops.items() if op != "Cast" and (nodes.low or nodes.fp32)]
    return sorted(rows, key=lambda row: (-row[1] - row[2], row[0]))


def _node_rows(plan: Plan) -> dict[str, Any]:
    """Returns the nodes for the page's script. Reasons repeat, so each row points into one list of them."""
    reasons = {reason: index for index, reason in enumerate(dict.fromkeys(d.reason for d in plan.nodes.values()))}
    rows = [
        [visible(name), visible(decision.op), (decision.stored_as or "").upper(), reasons[decision.reason]]
        for name, decision in plan.nodes.items()
    ]
    return {"reasons": [visible(reason) for reason in reasons], "rows": rows}
