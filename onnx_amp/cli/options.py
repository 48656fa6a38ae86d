"""The flags that several commands share, so that they are spelt and explained once."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from onnx_amp.errors import InputError


def _not_a_folder(path: Path | None) -> Path | None:
    if path is not None and (not path.name or os.path.isdir(path)):  # noqa: PTH112 - Path's raises on long names
        raise InputError(f"Cannot write {path}: it is a folder. Name a file in it.")
    return path


def output_option(metavar: str, help: str) -> Any:
    return typer.Option("--output", "-o", metavar=metavar, help=help, callback=_not_a_folder)


Json = Annotated[
    Path | None,
    typer.Option("--json", metavar="FILE", help="Write the report as JSON; - for standard output."),
]
JUnit = Annotated[
    Path | None,
    typer.Option("--junit", metavar="FILE", help="Write JUnit XML, with a test case for each check."),
]
Markdown = Annotated[Path | None, typer.Option("--markdown", metavar="FILE", help="Write the report as Markdown.")]
Html = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Write the report as one self-contained web page."),
]
Data = Annotated[
    str | None,
    typer.Option(
        "--data",
        metavar="SAMPLES",
        help="Sample inputs: a file such as inputs.npz, a folder, or the name of a built-in set.",
    ),
]
MaxDrift = Annotated[
    float | None,
    typer.Option(
        "--max-drift",
        metavar="L2",
        help="Largest relative L2 error of any output.  [default: 1e-2 for fp16, 5e-2 for bf16]",
    ),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option("--metric", metavar="SPEC", help="A further budget, such as 'top1>=0.99'. Repeatable."),
]
Baseline = Annotated[bool, typer.Option("--baseline", help="Add a row for onnxconverter-common on the same samples.")]
MinShare = Annotated[
    float | None,
    typer.Option(
        "--min-share",
        metavar="FRACTION",
        help="Fail when less than this share of multiply-accumulates is 16-bit, such as 0.9.",
    ),
]
