from pathlib import Path
from typing import Annotated

import typer

from onnx_amp.cli import options
from onnx_amp.cli.output import finish, protect


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="Any ONNX model.")],
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="Its plan, for the reasons.")] = None,
    json: options.Json = None,
) -> None:
    """Show precision by op type, the 16-bit shares and the casts."""
    from onnx_amp.workflow import inputs
    from onnx_amp.workflow.inspect import inspect

    protect(inputs.of_models(model), [plan], json=json)
    finish(inspect(model, plan=plan), json=json)
