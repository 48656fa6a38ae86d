"""onnx_amp recipes"""

import json as json_format
import sys
from typing import Annotated

import typer

from onnx_amp.cli.display import printable
from onnx_amp.cli.options import Json
from onnx_amp.cli.output import protect
from onnx_amp.errors import InputError
from onnx_amp.files import write_text


def command(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[RECIPE]", help="Check this recipe, and print what it sets as JSON."),
    ] = None,
    json: Json = None,
) -> None:
    """List the recipes: the bundled ones, and those in ./models."""
    from onnx_amp.workflow import inputs
    from onnx_amp.workflow.recipe_file import find_recipe, read_recipe, recipe_paths

    protect(recipe_paths().values() if name is None else inputs.of_source(name), json=json)
    if name is not None:
        from onnx_amp.workflow.recipes import Recipe

        recipe = find_recipe(name)
        Recipe(recipe)  # checks the source and the metrics
        _emit(recipe.content.model_dump(mode="json", exclude_defaults=True), str(json or "-"))
        return
    rows, mistakes = [], []
    for path in recipe_paths().values():
        try:
            content = read_recipe(path).content
        except InputError as error:  # one bad file must not hide the others
            mistakes.append(str(error))
            continue
        rows.append({"name": path.stem, "source": content.source, "description": content.description})
    if json:
        _emit(rows, str(json))
    if str(json) != "-":
        widths = [max(len(row[key]) for row in rows) for key in ("name", "source")]
        for row in rows:
            line = f"{row['name']:{widths[0]}}  {row['source']:{widths[1]}}  {row['description']}"
            print(printable(" ".join(line.splitlines()).rstrip()))
    for mistake in mistakes:
        print(f"warning: {printable(mistake)}", file=sys.stderr)


def _emit(content: object, destination: str) -> None:
    text = json_format.dumps(content, indent=2, sort_keys=True) + "\n"
    if destination == "-":
        sys.stdout.write(text)
    else:
        write_text(destination, text)
