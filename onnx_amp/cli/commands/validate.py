from pathlib import Path
from typing import Annotated

import typer

from onnx_amp.cli import options
from onnx_amp.cli.output import finish, protect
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
    baseline: options.Baseline = False,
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
    from onnx_amp.workflow import inputs
    from onnx_amp.workflow.validate import validate

    assert data is not None  # it has no default, so typer requires it

    read = inputs.of_models(reference, candidate, model), inputs.of_data(data), inputs.of_metrics(metric)
    protect(*read, json=json, junit=junit, markdown=markdown, html=html)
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
    if html and (graph := report.files.get("model")):  # an engine alone has no tensors to trace
        from onnx_amp.workflow.diagnose import add_diagnosis

        add_diagnosis(report, reference, graph.path, data, max_drift=max_drift)
    finish(report, json=json, junit=junit, markdown=markdown, html=html)
