"""Defines the commands. Each imports its operation only when it runs, which keeps `--help` quick."""

import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from onnx_amp import __version__
from onnx_amp.cli.display import printable
from onnx_amp.cli.flags import GroupedHelp, output_flag, with_flags
from onnx_amp.cli.line import HELP_FLAGS, RunCommand
from onnx_amp.cli.output import conclude, finish
from onnx_amp.errors import BudgetError, InputError
from onnx_amp.files import Cancelled, signals_deferred, unwound_when_cancelled
from onnx_amp.operations.guard import protect, source_files
from onnx_amp.options.declared import (
    BenchOptions,
    BuildOptions,
    ConvertOptions,
    DataOption,
    DiagnoseOptions,
    ExportOptions,
    InspectOptions,
    JsonOption,
    PageOptions,
    ReportOptions,
    RunOptions,
    ValidateOptions,
)
from onnx_amp.outputs.publish import Publication, publish_text

Reference = Annotated[Path, typer.Argument(metavar="REFERENCE", help="The FP32 model.")]
Verbose = Annotated[
    bool,
    typer.Option("--verbose", "-v", help="Print every check, figure and reason.", rich_help_panel=JsonOption.subject),
]

app = typer.Typer(
    name="onnx_amp",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": HELP_FLAGS, "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"onnx_amp {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Convert ONNX models to 16 or 8 bits, build TensorRT engines, and validate the drift.

    Exit status: 0 done and within budget, 1 budget missed, 2 bad input or usage, 3 a required runtime or
    device is missing.
    """


@app.command("bench")
@with_flags(options=BenchOptions, reports=JsonOption)
def bench_command(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="Engines or ONNX models. Speed-ups are against the first.")
    ],
    *,
    options: BenchOptions,
    reports: JsonOption,
) -> None:
    """Measure latency and throughput on the GPU, side by side."""
    from onnx_amp.operations.bench import bench

    protect(options, reports, models=models)
    finish(bench(models, **options.given), reports)


@app.command("build", cls=GroupedHelp)
@with_flags(options=BuildOptions, reports=JsonOption)
def build_command(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="An ONNX model or a folder. Its types are the engine's.")
    ],
    output: Annotated[
        Path | None, output_flag("OUT", "The engine; a folder for a folder.  [default: beside MODEL]")
    ] = None,
    *,
    verbose: Verbose = False,
    options: BuildOptions,
    reports: JsonOption,
) -> None:
    """Build a strongly typed TensorRT engine, and audit its kernels."""
    from onnx_amp.graph.model import Model
    from onnx_amp.operations.build import build, default_output, protect_build, stage_engines

    source, output = Model.at(model), output or default_output(model)
    protect_build(source, output, options, reports)
    with Publication() as publication:
        finish(
            build(model, stage_engines(publication, source, output), **options.given),
            reports,
            publication,
            verbose=verbose,
        )


@app.command("convert", cls=GroupedHelp)
@with_flags(options=ConvertOptions, reports=PageOptions)
def convert_command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The FP32 model, or its folder. It is never changed.")],
    output: Annotated[
        Path | None, output_flag("OUT", "A folder for a folder. Without it, no model is written: a dry run.")
    ] = None,
    *,
    verbose: Verbose = False,
    options: ConvertOptions,
    reports: PageOptions,
) -> None:
    """Convert a model to 16 or 8 bits, within a budget if given samples."""
    from onnx_amp.graph.model import Model
    from onnx_amp.operations.convert import convert, protect_convert, stage_converted

    source = Model.at(model)
    protect_convert(source, output, options, reports)
    with Publication() as publication:
        staged = output and stage_converted(publication, source, output)
        options = options.updated(save_plan=options.save_plan and publication.file(options.save_plan))
        with _without_collector() if options.data is None else nullcontext():
            try:
                result = convert(model, staged, **options.given)
            except BudgetError as error:
                result = error.result
        if reports.html and options.data and not model.is_dir():
            from onnx_amp.operations.diagnose import add_diagnosis

            written = staged if result.report.passed else None
            add_diagnosis(result.report, model, written or result.model, options.data, max_drift=options.max_drift)
        finish(result.report, reports, publication, verbose=verbose)


@contextmanager
def _without_collector() -> Iterator[None]:
    """Turns off garbage collection. With no samples, each graph is made once and stays alive."""
    from onnx_amp.graph.prepare import collector_paused

    with collector_paused():
        yield
        gc.freeze()


@app.command("diagnose")
@with_flags(options=DiagnoseOptions, reports=PageOptions, required=("data",))
def diagnose_command(
    reference: Reference,
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE.onnx", help="Any mixed version of it.")],
    *,
    verbose: Verbose = False,
    options: DiagnoseOptions,
    reports: PageOptions,
) -> None:
    """Find where a mixed model's drift starts, and why."""
    from onnx_amp.operations.diagnose import diagnose

    protect(options, reports, models=[reference, candidate])
    finish(diagnose(reference, candidate, **options.given), reports, verbose=verbose)


@app.command("doctor")
@with_flags(reports=JsonOption)
def doctor_command(*, reports: JsonOption) -> None:
    """Show versions, GPUs and what they support, and how to mend what is missing."""
    from onnx_amp.operations.doctor import doctor

    protect(reports)
    finish(doctor(), reports)


@app.command("export")
@with_flags(options=ExportOptions, samples=DataOption, reports=JsonOption)
def export_command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A recipe, hf:REPO, timm:NAME, file.py:function, a .pt2 file, or a saved model's folder.",
        ),
    ],
    output: Annotated[Path, output_flag("FILE", "The ONNX model to write; with --whole, a folder.")],
    static: Annotated[bool, typer.Option("--static", help="Keep every shape as in the example.")] = False,
    *,
    options: ExportOptions,
    samples: DataOption,
    reports: JsonOption,
) -> None:
    """Export a model as an FP32 eval graph, checked against its framework."""
    from onnx_amp.graph.save import stage_model
    from onnx_amp.operations.export import export, export_files
    from onnx_amp.operations.export_whole import stage_whole
    from onnx_amp.operations.recipe import find_recipe

    if static and options.dynamic_axes:
        raise InputError("Give --static or --dynamic, not both.")
    protect(samples, reports, reads=source_files(source), writes=export_files(source, options, output))
    options = options.updated(dynamic_axes={} if static else None)
    stage = stage_whole if find_recipe(source).content.export.updated(**options.given).whole else stage_model
    with Publication() as publication:
        result = export(source, output=stage(publication, output), data=samples.data, **options.given)
        finish(result.report, reports, publication)


@app.command("init")
def init_command(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="An .onnx file, any source of `export`, or a recipe to copy."),
    ],
    output: Annotated[Path | None, output_flag("FILE", "The recipe to write.  [default: models/NAME.toml]")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Start a recipe from a model, and print its path."""
    from onnx_amp.pipeline.recipe_draft import next_step, start_recipe

    path = start_recipe(model, output, force=force)
    print(printable(str(path)), flush=True)
    print(printable(next_step(path)), file=sys.stderr)


@app.command("inspect")
@with_flags(options=InspectOptions, reports=JsonOption)
def inspect_command(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="Any ONNX model.")],
    *,
    options: InspectOptions,
    reports: JsonOption,
) -> None:
    """Show precision by op type, the 16-bit shares, the casts, and whether overflow is ruled out."""
    from onnx_amp.operations.inspect import inspect

    protect(options, reports, models=[model])
    finish(inspect(model, **options.given), reports)


@app.command("recipes")
@with_flags(reports=JsonOption)
def recipes_command(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[RECIPE]", help="Check this recipe, and print what it sets as JSON."),
    ] = None,
    *,
    reports: JsonOption,
) -> None:
    """List the recipes: the bundled ones, and those in ./models."""
    from onnx_amp.operations.recipe import find_recipe, read_recipe, recipe_paths

    protect(reports, reads=recipe_paths().values() if name is None else source_files(name))
    if name is not None:
        from onnx_amp.pipeline.recipes import Recipe

        recipe = find_recipe(name)
        Recipe(recipe)  # checks the source and the metrics
        _emit(recipe.content.model_dump(mode="json", exclude_defaults=True), str(reports.json or "-"))
        return
    rows, mistakes = [], []
    for path in recipe_paths().values():
        try:
            content = read_recipe(path).content
        except InputError as error:  # one bad file must not hide the others
            mistakes.append(str(error))
            continue
        rows.append({"name": path.stem, "source": content.source, "description": content.description})
    if reports.json:
        _emit(rows, str(reports.json))
    if str(reports.json) != "-":
        widths = [max(len(row[key]) for row in rows) for key in ("name", "source")]
        for row in rows:
            line = f"{row['name']:{widths[0]}}  {row['source']:{widths[1]}}  {row['description']}"
            print(printable(" ".join(line.splitlines()).rstrip()))
    for mistake in mistakes:
        print(f"warning: {printable(mistake)}", file=sys.stderr)


def _emit(content: object, destination: str) -> None:
    text = json.dumps(content, indent=2, sort_keys=True) + "\n"
    if destination == "-":
        sys.stdout.write(text)
    else:
        publish_text(destination, text)


@app.command("run", cls=RunCommand)
@with_flags(flags=RunOptions)
def run_command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A recipe's name or file, an ONNX model, or what export takes.")
    ],
    *,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Run a whole pipeline: export, convert, validate, build, and for deploy, gate and package."""
    given = {name: value for name, value in flags.items() if value is not None}
    with unwound_when_cancelled():
        try:
            with signals_deferred():  # Only the code that is being imported can withdraw the last run's verdict.
                from onnx_amp.pipeline.run import report_bad_options, run
        except (KeyboardInterrupt, Cancelled) as error:
            report_bad_options(error, model, given)
            raise
        report = run(model, **given)
    conclude(report, ReportOptions.among(flags), verbose=verbose)


@app.command("validate", cls=GroupedHelp)
@with_flags(options=ValidateOptions, reports=ReportOptions, required=("data",))
def validate_command(
    reference: Reference,
    candidate: Annotated[Path, typer.Argument(help="Any mixed ONNX model or TensorRT engine, or a folder of them.")],
    model: Annotated[
        Path | None,
        typer.Option(metavar="MODEL.onnx", help="What the engine was built from, for the emulator's prediction."),
    ] = None,
    *,
    verbose: Verbose = False,
    options: ValidateOptions,
    reports: ReportOptions,
) -> None:
    """Measure a mixed model or an engine against FP32."""
    from onnx_amp.operations.validate import validate
    from onnx_amp.reports.write import append_job_summary

    protect(options, reports, models=[reference, candidate, model])
    report = validate(reference, candidate, model=model, **options.given)
    if reports.html and (graph := report.files.get("model")):  # an engine alone has no tensors to trace
        from onnx_amp.operations.diagnose import add_diagnosis

        add_diagnosis(report, reference, graph.path, options.data, max_drift=options.max_drift)
    append_job_summary(report)
    finish(report, reports, verbose=verbose)
