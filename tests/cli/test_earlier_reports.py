"""However a command ends without a verdict, no earlier pass stays under a name that it was to write."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import onnx_amp
from onnx_amp.cli.app import main
from onnx_amp.operations import validate
from onnx_amp.reports.earlier import is_report
from onnx_amp.reports.report import Report, Stop
from onnx_amp.reports.write import Format, render
from tests import command_line
from tests.projects import write_project
from tests.reports.examples import full_report
from tests.runtimes.doubles import nvml

PAGES = "--json r.json --markdown=r.markdown --html r.html"
ALL = f"{PAGES} --junit r.junit"
VALIDATE = f"validate net.onnx net.onnx --data inputs.npz {ALL}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.setattr("onnx_amp.cli.app.gc.freeze", lambda: None)
    monkeypatch.setattr("onnx_amp.cli.app.gc.set_threshold", lambda *thresholds: None)
    nvml.unplug(monkeypatch)
    Path("quick.toml").write_text('stages = ["export", "convert", "validate", "package"]\nreports = ["junit"]')
    for kind in Format:
        Path(f"r.{kind}").write_text(render(full_report(), kind), encoding="utf-8")


@pytest.fixture
def status_of(monkeypatch):
    def status(line):
        monkeypatch.setattr(sys, "argv", ["onnx_amp", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    return status


def left():
    """The formats whose earlier report is still there."""
    found = set()
    for kind in Format:
        with suppress(FileNotFoundError):
            if Path(f"r.{kind}").read_text(encoding="utf-8") == render(full_report(), kind):
                found.add(kind)
    return found


@pytest.mark.parametrize("kind", Format)
def test_every_format_is_recognised_whatever_its_verdict(kind):
    blocked = Report(command="run", model="a\nb", stop=Stop(message="No.", exit_status=2))
    for report in full_report(), blocked, Report(command="convert", model="m"):
        Path("report").write_text(render(report, kind), encoding="utf-8")
        assert is_report(Path("report"))


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (f"validate net.onnx absent.onnx --data inputs.npz {ALL}", 2),
        (f"validate net.onnx net.onnx {ALL}", 2),
        (f"{VALIDATE} --max-drift -1", 2),
        (f"{VALIDATE} --max-drift much", 2),
        (f"validate --max-drfit 1 net.onnx net.onnx --data inputs.npz {ALL}", 2),
        (f"valdiate net.onnx net.onnx --data inputs.npz {ALL}", 2),
        (f"{VALIDATE} --require-gpu", 3),
        (f"convert net.onnx -o net.onnx {PAGES}", 2),
        (f"convert net.onnx --precision fp17 {PAGES}", 2),
        (f"diagnose net.onnx absent.onnx --data inputs.npz {PAGES}", 2),
        ("inspect absent.onnx --json r.json", 2),
        ("export absent.pt2 -o out.onnx --json r.json", 2),
        ("build absent.onnx --json r.json", 2),
        ("bench net.onnx --json r.json", 3),
        (f"run net.toml --pipline deploy {ALL}", 2),
        (f"run net.toml --save-plan inputs.npz {ALL}", 2),
    ],
)
def test_an_error_leaves_no_earlier_report_under_the_names_given(status_of, line, status):
    assert status_of(line) == status
    assert left() == {kind for kind in Format if f"r.{kind}" not in line}


@pytest.mark.parametrize(("error", "status"), [(ZeroDivisionError, 70), (KeyboardInterrupt, 130)])
def test_nor_does_a_crash_or_ctrl_c(status_of, monkeypatch, error, status):
    def stop(*given, **named):
        raise error

    monkeypatch.setattr(validate, "validate", stop)
    assert (status_of(VALIDATE), left()) == (status, set())


@pytest.mark.slow
def test_nor_does_a_kill():
    Path("die.py").write_text("import os\ndef load(): os.kill(os.getpid(), 9)")
    assert command_line.onnx_amp(*VALIDATE.split(), "--data", "die.py:load").returncode == -signal.SIGKILL
    assert not left()


@pytest.mark.parametrize("mistake", ["--compare r.json", "--compar=./r.json"])
def test_a_report_that_the_command_reads_stays(status_of, mistake):
    assert (status_of(f"run net.toml {mistake} {ALL}"), left()) == (2, {Format.JSON})


@pytest.mark.parametrize("content", ['{"verdict": "mine"}', "## Notes\n\nPassed.", "<!doctype html><p>mine", "{"])
def test_a_file_that_is_no_report_stays(status_of, content):
    Path("mine").write_text(content)
    assert status_of("validate net.onnx --mistyped --json mine") == 2
    assert Path("mine").read_text() == content


def test_asking_for_help_removes_nothing(status_of):
    assert (status_of(f"{VALIDATE} --help"), left()) == (0, set(Format))


@pytest.mark.parametrize("out", [None, "out"])
@pytest.mark.parametrize("line", ["run --dta inputs.npz net.toml", "run net.toml --precision fp17"])
def test_a_line_that_cannot_be_parsed_blocks_the_runs_folder(status_of, line, out):
    folder = Path(out or "build/net")
    assert onnx_amp.run("net.toml", pipeline="quick.toml", out=out, cache=False).passed
    assert status_of(f"{line} --out {out}" if out else line) == 2
    assert Report.load(folder / "report.json").verdict == "blocked"
    assert 'errors="1"' in (folder / "report.xml").read_text()
    assert not (folder / "triton").exists()
