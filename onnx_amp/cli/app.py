"""The entry point: finds the commands, and turns errors into exit statuses."""

import gc
import importlib
import pkgutil
import sys
import traceback
import warnings
from typing import Annotated

import typer

from onnx_amp import __version__, progress
from onnx_amp.cli import commands
from onnx_amp.cli.display import printable, progress_bar
from onnx_amp.errors import CRASH_STATUS, OnnxAmpError, OnnxAmpWarning

app = typer.Typer(
    name="onnx_amp",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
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
    """Convert ONNX models to FP16 or BF16, build TensorRT engines, and validate the drift.

    Exit status: 0 done and within budget, 1 budget missed, 2 bad input or usage, 3 a required runtime or
    device is missing.
    """


for _module in pkgutil.iter_modules(commands.__path__):
    app.command(_module.name)(importlib.import_module(f"{commands.__name__}.{_module.name}").command)


def main() -> None:
    gc.set_threshold(200_000, 10, 10)  # imports and graphs make millions of objects that all stay alive
    warnings.simplefilter("ignore", OnnxAmpWarning)  # reports carry them
    try:
        with progress.shown_on(progress_bar):
            app(prog_name="onnx_amp")
    except OnnxAmpError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    except Exception:
        traceback.print_exc()
        print("onnx_amp crashed. This is a bug; please report it with the lines above.", file=sys.stderr)
        sys.exit(CRASH_STATUS)
    finally:
        gc.freeze()  # nor need they be scanned on the way out
