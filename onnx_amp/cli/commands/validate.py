from pathlib import Path
from typing import Annotated

import typer

from onnx_amp.cli import options
from onnx_amp.cli.output import finish
from onnx_amp.precision import Runtime


def command(
    reference: Annotated[Path, typer.Argument(metavar="REFERENCE.onnx", help="The FP32 model.")],
    candidate: Annotated[Path, typer.Argument(help="Any mixed ONNX model, or a TensorRT engine.")],
    data: options.Data,
    runtime: Annotated[
        Runtime, typer.Option(case_sensitive=False, help="auto: TensorRT, else CUDA, else the emulator.")
    ] = Runtime.AUTO,
    max_drift: options.MaxDrift = None,
    metric: options.Metrics = None,
    min_share: options.MinShare = None,
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Exit 3 rather than emulate.")] = False,
    baseline: Annotated[
        bool, typer.Option("--baseline", help="Add a row for onnxconverter-common on the same samples.")
    ] = False,
    model: Annotated[
        Path | None,
        typer.Option(metavar="MODEL.onnx", help="What the engine was built from, for the emulator's prediction."),
    ] = None,
    json: options.Json = None,
    junit: options.JUnit = None,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Measure a mixed model or an engine against FP32."""
    from onnx_amp.workflow.validate import validate

    assert data is not None  # it has no default, so typer requires it

    report = validate(
        reference,
        candidate,
        data,
        runtime=runtime,
        max_drift=max_drift,
        metric=metric,
        min_share=min_share,
        require_gpu=require_gpu,
        baseline=baseline,
        model=model,
    )
    finish(report, json=json, junit=junit, markdown=markdown, html=html)
