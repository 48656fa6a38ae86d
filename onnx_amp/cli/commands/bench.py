from pathlib import Path
from typing import Annotated

import typer

from onnx_amp.cli.options import Data, Json
from onnx_amp.cli.output import finish, protect


def command(
    models: Annotated[
        list[Path],
        typer.Argument(metavar="MODEL...", help="Engines or ONNX models. Speed-ups are against the first."),
    ],
    shapes: Annotated[
        str | None, typer.Option(metavar="SPEC", help="The shape of each dynamic input: ids:4x64,mask:4x64.")
    ] = None,
    data: Data = None,
    warmup: Annotated[float, typer.Option(metavar="SECONDS", help="Untimed runs first.")] = 1.0,
    duration: Annotated[float, typer.Option(metavar="SECONDS", help="Timed runs, for each model.")] = 3.0,
    json: Json = None,
) -> None:
    """Measure latency and throughput on the GPU, side by side."""
    from onnx_amp.workflow import inputs
    from onnx_amp.workflow.bench import bench

    protect(inputs.of_models(*models), inputs.of_data(data), json=json)
    finish(bench(models, shapes=shapes, data=data, warmup=warmup, duration=duration), json=json)
