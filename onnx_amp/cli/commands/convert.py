from pathlib import Path
from typing import Annotated, Any

import typer

from onnx_amp.cli import options
from onnx_amp.cli.output import finish, protect
from onnx_amp.errors import BudgetError
from onnx_amp.precision import IO, Level, Precision, Runtime, Target


def _choice(help: str) -> Any:
    return typer.Option(case_sensitive=False, help=help)


def _patterns(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} Names or globs; repeat, or separate with commas.")


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The FP32 model. It is never changed.")],
    output: Annotated[
        Path | None,
        options.output_option("OUT.onnx", "Without it, no model is written: a dry run."),
    ] = None,
    precision: Annotated[Precision | None, _choice("fp32 widens a 16-bit model.  [default: fp16]")] = None,
    level: Annotated[
        Level | None,
        _choice("OD: the allow list. O1: its neighbours too. O2: all that is legal and safe.  [default: O1]"),
    ] = None,
    target: Annotated[Target | None, _choice("The runtime that must accept it.  [default: tensorrt]")] = None,
    keep_ops: Annotated[list[str] | None, _patterns("OP", "Keep these op types in FP32.")] = None,
    keep_nodes: Annotated[list[str] | None, _patterns("NAME", "Keep these nodes or modules in FP32.")] = None,
    lower_ops: Annotated[list[str] | None, _patterns("OP", "Lower these op types.")] = None,
    lower_nodes: Annotated[list[str] | None, _patterns("NAME", "Lower these nodes or modules.")] = None,
    io: Annotated[IO | None, _choice("low: inputs and outputs take the precision too.  [default: keep]")] = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Store weights in 16 bits, and compute in FP32.")
    ] = False,
    policy: Annotated[Path | None, typer.Option(metavar="FILE", help="The options above, from TOML.")] = None,
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="Replay a saved plan.")] = None,
    save_plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save each node's precision and reason, as JSON.")
    ] = None,
    data: options.Data = None,
    max_drift: options.MaxDrift = None,
    metric: options.Metrics = None,
    min_share: options.MinShare = None,
    runtime: Annotated[Runtime | None, _choice("What judges the result and the search.  [default: emulated]")] = None,
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="For the search; 0 turns it off.  [default: 300]")
    ] = None,
    baseline: options.Baseline = False,
    json: options.Json = None,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Convert a model to FP16 or BF16, within a budget if given samples."""
    from onnx_amp.graph.save import data_path
    from onnx_amp.workflow import inputs
    from onnx_amp.workflow.convert import convert

    others = [policy, plan, save_plan, output, output and data_path(output)]
    read = inputs.of_models(model), inputs.of_data(data), inputs.of_metrics(metric)
    protect(*read, others, json=json, markdown=markdown, html=html)
    try:
        result = convert(
            model,
            output,
            precision=precision,
            level=level,
            target=target,
            keep_ops=keep_ops,
            keep_nodes=keep_nodes,
            lower_ops=lower_ops,
            lower_nodes=lower_nodes,
            io=io,
            weights_only=weights_only or None,
            policy=policy,
            plan=plan,
            save_plan=save_plan,
            data=data,
            max_drift=max_drift,
            metric=metric,
            min_share=min_share,
            runtime=runtime,
            time_limit=time_limit,
            baseline=baseline,
        )
    except BudgetError as error:
        result = error.result
    if html and data:
        from onnx_amp.workflow.diagnose import add_diagnosis

        written = output if result.report.passed else None
        add_diagnosis(result.report, model, written or result.model, data, max_drift=max_drift)
    finish(result.report, json=json, markdown=markdown, html=html)
