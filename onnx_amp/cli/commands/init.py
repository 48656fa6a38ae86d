"""onnx_amp init"""

from pathlib import Path
from typing import Annotated

import typer

from onnx_amp.cli.display import printable


def command(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="An .onnx file, any source of `export`, or a recipe to copy."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The recipe to write.  [default: models/NAME.toml]"),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Start a recipe from a model, and print its path."""
    from onnx_amp.workflow.recipe_draft import start_recipe

    print(printable(str(start_recipe(model, output, force=force))))
