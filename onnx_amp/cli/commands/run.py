from pathlib import Path
from typing import Annotated

import typer

from onnx_amp.cli.options import Data, Html, Json, JUnit, Markdown, MaxDrift, Metrics, MinShare
from onnx_amp.cli.output import conclude
from onnx_amp.precision import Precision


def command(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A recipe's name or file, an ONNX model, or what export takes."),
    ],
    pipeline: Annotated[
        str, typer.Option(metavar="NAME", help="convert, deploy, or a pipeline file of your own.")
    ] = "convert",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the outputs go.  [default: build/MODEL]")
    ] = None,
    data: Data = None,
    precision: Annotated[
        Precision | None,
        typer.Option(case_sensitive=False, help="In place of the recipe's.  [default: fp16]"),
    ] = None,
    max_drift: MaxDrift = None,
    metric: Metrics = None,
    min_share: MinShare = None,
    compare: Annotated[
        Path | None,
        typer.Option(
            metavar="REPORT",
            help="An earlier report.json. Fail if drift, 16-bit share, kernels or latency got worse.",
        ),
    ] = None,
    allow_emulated: Annotated[
        bool,
        typer.Option("--allow-emulated", help="With no GPU, go ahead on the emulator's word, and say so."),
    ] = False,
    cache: Annotated[bool, typer.Option(help="Reuse and store what the stages make.")] = True,
    cache_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The cache.  [default: $ONNX_AMP_CACHE, or ~/.cache/onnx_amp]"),
    ] = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Run every stage again, and replace its cache entry.")
    ] = False,
    json: Json = None,
    junit: JUnit = None,
    markdown: Markdown = None,
    html: Html = None,
) -> None:
    """Run a whole pipeline: export, convert, validate, build, and for deploy, gate and package."""
    from onnx_amp.reports.write import STANDARD_OUTPUT
    from onnx_amp.workflow.run import run

    report = run(
        model,
        pipeline=pipeline,
        out=out,
        data=data,
        precision=precision,
        max_drift=max_drift,
        metric=metric,
        min_share=min_share,
        compare=compare,
        allow_emulated=allow_emulated,
        cache=cache,
        cache_dir=cache_dir,
        refresh=refresh,
        json=json,
        junit=junit,
        markdown=markdown,
        html=html,
    )
    conclude(report, quiet=STANDARD_OUTPUT in (json, junit, markdown, html))
