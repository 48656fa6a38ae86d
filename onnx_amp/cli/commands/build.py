from pathlib import Path
from typing import Annotated

import typer

from onnx_amp.cli.options import Data, Json, output_option
from onnx_amp.cli.output import finish, protect
from onnx_amp.runtimes.tensorrt.choices import Compatibility, Flavor


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model. Its types are the engine's.")],
    output: Annotated[
        Path | None,
        output_option("FILE", "The engine.  [default: beside MODEL, as .engine]"),
    ] = None,
    shapes: Annotated[
        str | None, typer.Option(metavar="SPEC", help="One shape for each dynamic input: ids:4x64,mask:4x64.")
    ] = None,
    min_shapes: Annotated[str | None, typer.Option(metavar="SPEC", help="The smallest shapes.")] = None,
    opt_shapes: Annotated[str | None, typer.Option(metavar="SPEC", help="The shapes to tune for.")] = None,
    max_shapes: Annotated[str | None, typer.Option(metavar="SPEC", help="The largest shapes.")] = None,
    data: Data = None,
    plan: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The conversion's plan. Fail if a node that it protects is narrowed."),
    ] = None,
    flavor: Annotated[
        Flavor, typer.Option(help="auto takes TensorRT where it has a GPU, and otherwise TensorRT-RTX.")
    ] = Flavor.AUTO,
    workspace: Annotated[
        int | None, typer.Option(metavar="MIB", help="Limit the scratch memory that a kernel may use.")
    ] = None,
    optimization_level: Annotated[
        int | None, typer.Option(metavar="0-5", help="Higher levels search longer.  [default: 3]")
    ] = None,
    tf32: Annotated[bool, typer.Option("--tf32", help="Let FP32 products round to TF32.")] = False,
    timing_cache: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read and update this cache of kernel timings.")
    ] = None,
    plugin: Annotated[
        list[Path] | None, typer.Option(metavar="LIBRARY", help="Load a plugin library. Repeatable.")
    ] = None,
    hardware_compatibility: Annotated[
        Compatibility, typer.Option(help="TensorRT: the other GPUs that the engine must run on.")
    ] = Compatibility.NONE,
    compute_capability: Annotated[
        list[str] | None, typer.Option(metavar="8.9", help="TensorRT-RTX: a GPU to build for. Repeatable.")
    ] = None,
    json: Json = None,
) -> None:
    """Build a strongly typed TensorRT engine, and audit its kernels."""
    from onnx_amp.runtimes.tensorrt.manifest import manifest_path
    from onnx_amp.workflow import inputs
    from onnx_amp.workflow.build import build

    output = output or model.parent / f"{model.stem}.engine"
    others = [plan, timing_cache, *(plugin or ()), output, manifest_path(output)]
    protect(inputs.of_models(model), inputs.of_data(data), others, json=json)
    report = build(
        model,
        output,
        shapes=shapes,
        min_shapes=min_shapes,
        opt_shapes=opt_shapes,
        max_shapes=max_shapes,
        data=data,
        flavor=flavor,
        plan=plan,
        workspace=workspace,
        optimization_level=optimization_level,
        tf32=tf32,
        timing_cache=timing_cache,
        plugins=plugin or (),
        hardware_compatibility=hardware_compatibility,
        compute_capabilities=compute_capability or (),
    )
    finish(report, json=json)
