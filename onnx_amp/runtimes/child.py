"""Calls functions in another Python process, so that native code which crashes or hangs does not take this one along.

It is started as a command, since multiprocessing would run the caller's script again, or fork its CUDA context.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar, cast

from onnx_amp.errors import OnnxAmpError, UnavailableError
from onnx_amp.files import using_temporary_space

P = ParamSpec("P")
T = TypeVar("T")

_READY = b"onnx_amp is ready\n"
_OUTPUT_BYTES_KEPT = 8192
_EXIT_SECONDS = 5


class CrashError(UnavailableError):
    """The child ended without an answer. `output` is the end of what it printed during the call."""

    def __init__(self, status: int, output: str) -> None:
        self.status, self.output = status, output
        last_line = output.strip().rpartition("\n")[2]
        super().__init__(f"A child process ended with {self.ending}{f': {last_line}' if last_line else ''}.")

    @property
    def ending(self) -> str:
        """Returns how the child ended, such as "SIGSEGV (Segmentation fault)" or "exit status 1"."""
        if self.status < 0:
            name = next((each.name for each in signal.Signals if each == -self.status), f"signal {-self.status}")
            return f"{name} ({signal.strsignal(-self.status)})"
        # Windows has no signals, and gives such codes as 0xC0000005.
        return f"exit status {self.status}" if self.status < 256 else f"exception 0x{self.status:08X}"


class Child:
    """A Python process that runs functions on request. What one call leaves in it stays for the next.

    The functions, their arguments and their results are pickled.
    """

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        with using_temporary_space():
            self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it has no name, so cannot be left behind)
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        environment = {**os.environ, **(variables or {}), "PYTHONPATH": os.pathsep.join(_import_path())}
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._output, env=environment
            )
        except OSError as error:
            self._output.close()
            raise UnavailableError(f"Cannot start {sys.executable!r} as a child process: {error.strerror}.") from error
        self._requests, self._answers = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        self._is_ready = False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        """Returns the function's result, or raises its error. Raises CrashError if the child ends meanwhile."""
        printed_before = os.fstat(self._output.fileno()).st_size
        try:
            # Whatever Python printed as it started comes first.
            self._is_ready = self._is_ready or any(line.endswith(_READY) for line in self._answers)
            _send((function, arguments, keywords), self._requests)
            result, error = pickle.load(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._crash_error(printed_before) from None
        if error:
            raise error
        return cast(T, result)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in self._requests, self._answers, self._output:
            with suppress(OSError):
                file.close()

    def _crash_error(self, printed_before: int) -> CrashError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        status = self._process.wait()
        self._output.seek(max(printed_before, self._output.seek(0, os.SEEK_END) - _OUTPUT_BYTES_KEPT))
        return CrashError(status, self._output.read().decode(errors="replace"))


def _import_path() -> list[str]:
    """Returns the caller's import path, which a notebook may have added to, or left behind by changing folder."""
    path = [str(Path(entry).absolute()) for entry in sys.path if isinstance(entry, str)]
    home = str(Path(__file__).parents[2])
    return path if home in path else [home, *path]


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, protocol=5)  # Protocol 5 writes a PickleBuffer without copying it.
    pipe.flush()


def serve() -> None:
    """Answers calls in the child, until the parent ends."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Native code never sees KeyboardInterrupt.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not reach the pipe.
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_queue_requests, args=[requests], daemon=True).start()
    answers.write(_READY)
    answers.flush()
    while True:
        _send(_result_or_error(*requests.get()), answers)


def _queue_requests(requests: "queue.SimpleQueue[Any]") -> None:
    """Queues the parent's requests.

    The pipe closes when the parent ends, however it ends, and then so must the work.
    """
    try:
        with os.fdopen(os.dup(0), "rb") as pipe:
            while True:
                requests.put(pickle.load(pipe))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _result_or_error(function: Callable[..., Any], arguments: Any, keywords: Any) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments, **keywords), None
    except (OnnxAmpError, MemoryError) as error:
        return None, error
    except Exception:  # This is a bug, whose own class may not survive pickling.
        return None, RuntimeError(f"In a child process:\n{traceback.format_exc()}")
