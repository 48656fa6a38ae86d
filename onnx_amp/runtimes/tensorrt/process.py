"""Keeps the child process that TensorRT builds in. It waits a little for the next build, since a search makes many."""

import atexit
import os
import sys
import tempfile
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from onnx_amp.errors import InputError
from onnx_amp.files import scratch_folder
from onnx_amp.options.choices import Flavor
from onnx_amp.runtimes.child import Child

_IDLE_SECONDS = 10.0  # Meanwhile it holds its memory, and on a GPU a CUDA context.
_READ_AT_START = ("CUDA_", "LD_", "PATH", "POLYGRAPHY_", "TRT_")

_lock = threading.Lock()
_waiting: list[tuple[Hashable, Child, threading.Timer]] = []


@contextmanager
def process_for(flavor: Flavor, plugins: Sequence[str] = ()) -> Iterator[Child]:
    """Lends a process for one build.

    Anything but bad input ends it at once: Ctrl-C, SIGTERM, or a failure that may have spoilt it.
    """
    variables = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
    setup = flavor, frozenset(variables.items()), tuple(sys.path)
    with scratch_folder() as folder:
        # A plugin library cannot be unloaded, so its process serves one build.
        child = (None if plugins else _take_waiting(setup)) or _start(flavor)
        is_reusable = False
        try:
            child.call(_use_temporary_folder, str(folder))
            yield child
            is_reusable = True
        except InputError:
            is_reusable = True
            raise
        finally:
            if is_reusable and child.is_alive and not plugins:
                _keep_waiting(setup, child)
            else:
                child.close()


@atexit.register
def dismiss() -> None:
    """Ends the process that waits, if there is one."""
    _take_waiting(None)


def _start(flavor: Flavor) -> Child:
    return Child({"POLYGRAPHY_USE_TENSORRT_RTX": str(int(flavor is Flavor.RTX))})


def _take_waiting(wanted: Hashable) -> Child | None:
    """Returns the waiting process if it has the `wanted` setup, and ends any other."""
    found = None
    with _lock:
        while _waiting:
            setup, child, timer = _waiting.pop()
            timer.cancel()
            if found is None and setup == wanted and child.is_alive:
                found = child
            else:
                child.close()
    return found


def _keep_waiting(setup: Hashable, child: Child) -> None:
    timer = threading.Timer(_IDLE_SECONDS, dismiss)
    timer.daemon = True
    with _lock:
        _waiting.append((setup, child, timer))
        timer.start()


def _use_temporary_folder(folder: str) -> None:
    """Points the child at a folder that the parent removes, since a child that is killed cannot clean up."""
    os.environ.update(dict.fromkeys(("TMPDIR", "TMP", "TEMP"), folder))
    tempfile.tempdir = None


def _forget() -> None:
    """Forgets the waiting process, which a fork must not share with its parent."""
    global _lock
    _lock = threading.Lock()
    _waiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
