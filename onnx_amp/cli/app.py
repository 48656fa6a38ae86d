"""Runs a command, and turns errors into exit statuses."""

import gc
import sys
import traceback
import warnings

from onnx_amp import progress
from onnx_amp.cli.commands import app
from onnx_amp.cli.display import printable, progress_bar
from onnx_amp.cli.line import CommandLine
from onnx_amp.errors import CRASH_STATUS, InputError, OnnxAmpError, OnnxAmpWarning


def main() -> None:
    gc.set_threshold(200_000, 10, 10)  # imports and graphs make millions of objects that all stay alive
    warnings.simplefilter("ignore", OnnxAmpWarning)  # reports carry them
    try:
        CommandLine.of(sys.argv[1:]).remove_earlier_reports()
        with progress.shown_on(progress_bar):
            app(prog_name="onnx_amp")
    except OnnxAmpError as error:
        print("error:", printable("\n".join([str(error), *getattr(error, "__notes__", [])])), file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:  # the system refused a file: no room, no permission, an impossible name
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(InputError.exit_status)
    except Exception:
        traceback.print_exc()
        print("onnx_amp crashed. This is a bug; please report it with the lines above.", file=sys.stderr)
        sys.exit(CRASH_STATUS)
    finally:
        gc.freeze()  # nor need they be scanned on the way out
