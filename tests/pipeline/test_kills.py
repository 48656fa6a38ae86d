"""`deploy` is cut short at each stage and each write, in a folder that holds an earlier release."""

import json
import signal
from pathlib import Path

import pytest

from onnx_amp import run
from onnx_amp.outputs.staging import Staging
from onnx_amp.pipeline import gate
from onnx_amp.pipeline.definition import Stage
from tests.cutting import each_cut, full_disk, kill, sender, visible
from tests.projects import write_model, write_project
from tests.runtimes.doubles import nvml

pytestmark = pytest.mark.slow

OUT = Path("out")
REPORTS = {"report.json", "report.html", "report.md", "report.xml"}
MINE = {"notes.txt": b"mine"}
PAGE = "<!doctype html><span>onnx_amp "


def deploy(out=OUT):
    """Both releases are in the cache, which lies outside the working folder and so is not cut."""
    return run("net.toml", pipeline="deploy", out=out, allow_emulated=True, cache_dir="../cache")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """The tests share it, so that each release's engine is built once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def releases(tmp_path, cache, monkeypatch):
    """The folder holds the old release. Returns the files of both."""
    (tmp_path / "cache").symlink_to(cache)
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(write_project(project))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    # Compiling the page's template would be most of each run's time.
    monkeypatch.setattr("onnx_amp.reports.html.to_html", lambda report: PAGE + report.verdict)
    nvml.unplug(monkeypatch)
    deploy()
    write_model(Path(), seed=2)
    deploy("new")
    old, new = visible(OUT), visible(Path("new"))
    assert old["triton/net/1/model.onnx"] != new["triton/net/1/model.onnx"]
    (OUT / "notes.txt").write_bytes(MINE["notes.txt"])
    return old, new


def without_reports(files):
    return {name: content for name, content in files.items() if name not in REPORTS | MINE.keys()}


def check_what_is_left(old, new):
    """Returns the verdict that is visible, if any."""
    left = visible(OUT)
    outputs, wholes = without_reports(left), [without_reports(old), without_reports(new)]
    verdict = json.loads(left["report.json"])["verdict"] if "report.json" in left else None
    assert MINE.items() <= left.items()
    assert any(outputs.items() <= whole.items() for whole in wholes), "old and new files are mixed"
    has_package = any(name.startswith("triton") for name in left)
    if verdict == "passed" or left.get("report.html") == f"{PAGE}passed".encode() or has_package:
        assert outputs in wholes
        assert verdict in ("passed", None)
    if verdict == "passed":
        assert left == old | MINE or (outputs == wholes[1] and left.keys() >= REPORTS)
    if outputs != wholes[1]:
        assert old.items() <= (visible(OUT / ".last-good") | {n: c for n, c in left.items() if c == old.get(n)}).items()
    return verdict


def check_the_next_run(new):
    report = deploy()
    assert report.verdict == "passed"
    assert without_reports(visible(OUT)) == without_reports(new)
    assert [path.name for path in OUT.rglob(".*")] == [".onnx_amp.json"]


def test_a_kill_at_each_write_and_rename(releases):
    verdicts, seen = [], set()
    for _ in each_cut(deploy, kill, OUT, events={"open", "os.rename"}):
        verdicts.append(check_what_is_left(*releases))
        # The next run discards what was staged, unless there is a journal. So many cuts look the same to it.
        state = frozenset(path for pattern in ("*", ".last-good/*", "*.staging/*.json") for path in OUT.glob(pattern))
        if state not in seen:
            seen.add(state)
            check_the_next_run(releases[1])
    assert (verdicts[0], verdicts[-1]) == ("passed", "passed")
    assert "blocked" in verdicts


@pytest.mark.parametrize("cut", [kill, sender(signal.SIGINT), sender(signal.SIGTERM)], ids=["kill", "ctrl-c", "term"])
def test_a_stop_as_a_stage_starts(releases, monkeypatch, cut):
    def announced(stages, stage, record):
        if stage in chosen:
            Path("stage").write_text(stage)
            Path("stage").unlink()
        run_stage(stages, stage, record)

    chosen = list(Stage) if cut is kill else [Stage.EXPORT, Stage.PACKAGE]
    run_stage, stops = gate._run_stage, 0
    monkeypatch.setattr(gate, "_run_stage", announced)
    for _ in each_cut(deploy, cut, OUT, events={"os.remove"}, of="stage"):
        assert check_what_is_left(*releases) == "blocked"
        assert cut is kill or not list(OUT.glob("*.staging"))
        stops += 1
        if cut is kill:
            check_the_next_run(releases[1])
    assert stops == len(chosen)


def test_a_disk_that_fills_up_leaves_no_pass_beside_other_outputs(releases):
    for _ in each_cut(deploy, full_disk, OUT, events={"open"}, of="report.xml"):
        assert check_what_is_left(*releases) == "blocked"
        assert "No space left" in (OUT / "report.json").read_text()
        assert not without_reports(visible(OUT))


@pytest.mark.parametrize(("event", "name"), [("os.mkdir", Staging.name_for("")), ("open", "leaving.json")])
def test_a_disk_that_is_full_from_the_start_leaves_no_earlier_pass(releases, event, name):
    old = releases[0]
    next(each_cut(deploy, full_disk, OUT, events={event}, of=name))
    assert visible(OUT) == without_reports(old) | MINE
