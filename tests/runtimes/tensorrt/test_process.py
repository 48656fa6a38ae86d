"""The builder's process. A plugin library does the crashing, so that no test rests on a fault in TensorRT."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.graph.load import load
from onnx_amp.operations.build import build
from onnx_amp.options.choices import Flavor
from onnx_amp.runtimes.child import Child, CrashError
from onnx_amp.runtimes.tensorrt import failures, process
from onnx_amp.runtimes.tensorrt.library import Release
from tests.graphs import parse, saved
from tests.programs import find_program
from tests.runtimes.doubles import nvml

pytestmark = pytest.mark.slow

MODEL = parse("g (float[4] x) => (float[4] y) { y = Neg(x) }")
HEADERS = "".join(f"#include <{name}.h>\n" for name in ("signal", "stdio", "stdlib", "unistd"))


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    nvml.unplug(monkeypatch)


def plugin(folder, on_load):
    source = f"{HEADERS} __attribute__((constructor)) void load(void) {{ {on_load} }}"
    command = [find_program("cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "plugin.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder / "plugin.so"


@pytest.mark.parametrize(
    ("on_load", "kind", "cause"),
    [
        ("raise(SIGSEGV);", InputError, r"RTX [\d.]+ crashed with SIGSEGV .* while reading the model"),
        (r'fputs("no such tile\n", stderr); abort();', InputError, r"SIGABRT.*\n.*It last said: no such tile"),
        (r'fputs("what(): std::bad_alloc\n", stderr); abort();', UnavailableError, "ran out of memory.*bad_alloc"),
        ("raise(SIGKILL);", UnavailableError, "was killed.*when memory runs out"),
    ],
    ids=["segfault", "abort", "out of memory", "killed"],
)
def test_a_crash_is_an_error_that_names_its_cause(tmp_path, on_load, kind, cause):
    with pytest.raises(kind, match=cause):
        build(MODEL, tmp_path / "m.engine", plugins=[plugin(tmp_path, on_load)])
    assert [path.name for path in tmp_path.iterdir()] == ["plugin.so"]


def test_memory_that_runs_out_in_the_parser_is_not_blamed_on_the_model():
    error = SimpleNamespace(node_operator=lambda: "", desc=lambda: "std::bad_alloc")
    parser = SimpleNamespace(num_errors=1, get_error=lambda index: error)
    assert isinstance(failures.parse_failure(Release(Flavor.RTX, "1.7", []), parser, []), UnavailableError)


def test_a_crash_that_is_known_names_its_node():
    text = "g (float16[1, 2, 16, 32] q) => (float16[1, 2, 16, 32] y) { [own] y = Attention(q, q, q) }"
    crash, model = CrashError(-signal.SIGSEGV, ""), load(parse(text, opset=23))
    error = failures.crash_failure(Release(Flavor.RTX, "1.7", []), "building", crash, model)
    assert "Node 'own' (Attention) has one tensor as query, key and value" in str(error)


def has_ended(pid):
    """One whose parent was killed may be left for init to reap."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    return True


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


HANGS = """char path[4096]; snprintf(path, sizeof path, "%s/litter", getenv("TMPDIR")); fclose(fopen(path, "w"));
    FILE *note = fopen("pid", "w"); fprintf(note, "%d", getpid()); fclose(note); for (;;) pause();"""
UNGUARDED = """
import signal
import onnx_amp
signal.signal(signal.SIGINT, signal.default_int_handler)
print("started", flush=True)
onnx_amp.build("m.onnx", "m.engine", plugins=["plugin.so"])
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_to_the_caller_ends_the_builder_and_leaves_nothing(tmp_path, number):
    saved(MODEL, tmp_path / "m.onnx")
    plugin(tmp_path, HANGS)
    (tmp_path / "script.py").write_text(UNGUARDED)
    (temporary := tmp_path / "temporary").mkdir()
    given = {"cwd": tmp_path, "env": {**os.environ, "TMPDIR": str(temporary)}, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "script.py"], stderr=subprocess.DEVNULL, **given) as caller:
        try:
            eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
            assert list(temporary.rglob("litter"))
            caller.send_signal(number)
            assert (caller.wait(30), caller.stdout.read()) == (-number, b"started\n")
        finally:
            caller.kill()
    assert has_ended((tmp_path / "pid").read_text())
    assert not [*temporary.iterdir(), *tmp_path.glob("*m.engine*")]


ORPHANING = """
import os, time
from onnx_amp.runtimes.child import Child
child = Child()
print(child.call(os.getpid), flush=True)
child.call(time.sleep, 600)
"""


def test_a_child_does_not_outlive_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", ORPHANING], stdout=subprocess.PIPE) as caller:
        pid = int(caller.stdout.readline())
        caller.kill()
    eventually(lambda: has_ended(pid))


def test_what_is_printed_does_not_spoil_an_answer_and_a_bug_keeps_its_traceback(monkeypatch, tmp_path, capfd):
    (tmp_path / "sitecustomize.py").write_text("print('a greeting', end='', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(Child()) as child:
        assert child.call(os.write, 1, b"noise") == 5
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            child.call(divmod, 1, 0)
    assert capfd.readouterr() == ("", "")


def builders_pid():
    with process.process_for(Flavor.RTX) as child:
        return child.call(os.getpid)


def test_a_process_serves_the_next_build_unless_it_is_stale_dead_or_idle(monkeypatch):
    first = builders_pid()
    assert builders_pid() == first
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    second = builders_pid()
    assert second != first
    assert has_ended(first)

    os.kill(second, signal.SIGKILL)
    eventually(lambda: not process._waiting[0][1].is_alive)
    monkeypatch.setattr(process, "_IDLE_SECONDS", 0)
    third = builders_pid()
    eventually(lambda: has_ended(third))
