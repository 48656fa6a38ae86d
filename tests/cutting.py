"""Cuts a command short at each of its changes to the file system. Each try is a fork of this warm process."""

import errno
import itertools
import os
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

_CHANGES = {"os.rename", "os.mkdir", "os.rmdir", "os.remove"}


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def sender(number):
    return lambda: signal.raise_signal(number)


def _is_change(event, arguments, events, name):
    """Only changes under the working folder count, and only those that can succeed."""
    if event not in events or not isinstance(path := arguments[0], str | os.PathLike):
        return False
    if not Path(path).absolute().is_relative_to(Path.cwd()) or name not in (None, Path(path).name):
        return False
    if event == "open":
        return bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    return os.path.lexists(path) == (event != "os.mkdir")


def _cut_at(count, command, cut, events, name):
    """Returns whether the command got as far as that change."""
    reached, tell = os.pipe()
    if (child := os.fork()) == 0:
        status, changes = 0, itertools.count(1)

        def before(event, arguments):
            if _is_change(event, arguments, events, name) and next(changes) == count:
                os.write(tell, b"!")
                cut()

        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.alarm(120)  # A fork that inherits a held lock must not hang the suite.
            sys.addaudithook(before)
            command()
        except BaseException:
            status = 1
            traceback.print_exc()
        finally:
            os._exit(status)
    os.close(tell)
    status = os.waitpid(child, 0)[1]
    with os.fdopen(reached, "rb") as pipe:
        was_cut = bool(pipe.read())
    assert was_cut or status == 0, "the command fails by itself"
    return was_cut


def each_cut(command, cut, folder, *, events=frozenset({"open", *_CHANGES}), of=None):
    """Yields after each cut, and then puts `folder` back as it was. `of` limits the cuts to files of one name."""
    with tempfile.TemporaryDirectory() as scratch:
        before = shutil.copytree(folder, Path(scratch, "before"))
        for count in itertools.count(1):
            if not _cut_at(count, command, cut, events, of):
                assert count > 1, "the command changed nothing"
                return
            yield count
            shutil.rmtree(folder)
            shutil.copytree(before, folder)


def visible(folder):
    """Returns the content of each file that is not hidden, by its path in the folder."""
    files = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    shown = (name for name in files if not any(part.startswith(".") for part in name.parts))
    return {name.as_posix(): files[name].read_bytes() for name in shown}
