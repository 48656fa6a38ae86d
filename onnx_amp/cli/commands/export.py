"""onnx_amp export"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from onnx_amp.cli.options import Json, output_option
from onnx_amp.errors import InputError


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A recipe, hf:REPO, timm:NAME, file.py:function, a .pt2 file, or a saved model's folder.",
        ),
    ],
    output: Annotated[Path, output_option("FILE", "The ONNX model to write.")],
    input_names: Annotated[str | None, typer.Option(metavar="A,B", help="Names for the inputs, in order.")] = None,
    output_names: Annotated[str | None, typer.Option(metavar="A,B", help="Names for the outputs, in order.")] = None,
    dynamic: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT:AXES",
            help="Dynamic axes, such as 'image:0=batch,2=height'. Repeatable.  [default: the batch]",
        ),
    ] = None,
    static: Annotated[bool, typer.Option("--static", help="Keep every shape as in the example.")] = False,
    fold_batchnorm: Annotated[
        bool | None,
        typer.Option(
            "--fold-batchnorm/--keep-batchnorm",
            help="Merge BatchNorm into the convolution before it, in FP32.",
        ),
    ] = None,
    opset: Annotated[int | None, typer.Option(metavar="N", help="From 18 to 22.  [default: 20]")] = None,
    exporter: Annotated[
        Literal["auto", "dynamo", "torchscript"] | None,
        typer.Option(help="PyTorch's exporter. auto tries dynamo, then TorchScript."),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A hub model's task, in place of the one in its config."),
    ] = None,
    revision: Annotated[str | None, typer.Option(metavar="REF", help="A hub branch, tag or commit.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code in a hub repository.")
    ] = False,
    weights: Annotated[
        str | None, typer.Option(metavar="timm:NAME", help="The checkpoint for a paddle:ARCHITECTURE.")
    ] = None,
    json: Json = None,
) -> None:
    """Export a model as an FP32 eval graph, checked against its framework."""
    from onnx_amp.cli.output import finish, protect
    from onnx_amp.graph.save import data_path
    from onnx_amp.workflow import inputs
    from onnx_amp.workflow.export import export

    if static and dynamic:
        raise InputError("Give --static or --dynamic, not both.")
    protect(inputs.of_source(source), [output, data_path(output)], json=json)
    result = export(
        source,
        output=output,
        input_names=_names(input_names),
        output_names=_names(output_names),
        dynamic_axes={} if static else dict(map(_axes, dynamic)) if dynamic else None,
        opset=opset,
        fold_batchnorm=fold_batchnorm,
        exporter=exporter,
        task=task,
        revision=revision,
        trust_remote_code=trust_remote_code or None,
        weights=weights,
    )
    finish(result.report, json=json)


def _names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def _axes(text: str) -> tuple[str, dict[int, str]]:
    name, _, axes = text.rpartition(":")
    pairs = [axis.partition("=") for axis in axes.split(",")]
    if not name or not all(index.strip().removeprefix("-").isdecimal() and axis for index, _, axis in pairs):
        raise InputError(f"--dynamic: cannot read '{text}'. Write INPUT:0=batch,1=sequence.")
    return name, {int(index): axis.strip() for index, _, axis in pairs}
