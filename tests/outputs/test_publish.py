"""A command's outputs are the old ones or the new ones, wherever it is cut short."""

import errno
import json
import os
import signal
import stat
import threading
from pathlib import Path

import onnx
import pytest

import onnx_amp
from onnx_amp import InputError
from onnx_amp.cli.commands import app
from onnx_amp.outputs.ledger import GRAPHS_LEDGER
from onnx_amp.outputs.publish import Publication
from onnx_amp.outputs.staging import Staging, final_path
from tests.cutting import each_cut, full_disk, kill, sender, visible
from tests.projects import names_in, write_model, write_project

HOME = Path("home")
OLD = {"net/a.onnx": b"old", "net/gone.onnx": b"old", "plans/plan.json": b"old", "report.json": b"old"}
NEW = {"net/a.onnx": b"new", "net/b.onnx": b"new", "plans/plan.json": b"new", "report.json": b"new"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path))


def publish(files):
    with Publication() as publication:
        folder = publication.folder(HOME / "net", GRAPHS_LEDGER)
        folder.mkdir()
        for name, content in files.items():
            if name.startswith("net/"):
                (folder / Path(name).name).write_bytes(content)
            else:
                publication.file(HOME / name, has_verdict=name == "report.json").write_bytes(content)
        publication.commit()


def recover():
    with Publication() as publication:
        publication.folder(HOME / "net", GRAPHS_LEDGER)


def litter():
    return list(Path().rglob("*.staging*"))


@pytest.mark.slow
@pytest.mark.parametrize("mine", [{}, {"net/notes.txt": b"mine"}], ids=["alone", "beside a file of the user's"])
def test_a_kill_never_mixes_old_and_new_and_the_next_command_makes_them_whole(mine):
    publish(OLD)
    for name, content in mine.items():
        (HOME / name).write_bytes(content)
    outcomes = []
    for _ in each_cut(
        lambda: publish(NEW), kill, HOME, events={"os.rename"} if mine else {"open", "os.rename", "os.remove"}
    ):
        left = visible(HOME)
        assert left.items() <= (OLD | mine).items() or left.items() <= (NEW | mine).items()
        assert mine.items() <= left.items()
        assert "report.json" not in left or left in (OLD | mine, NEW | mine)
        assert mine or len([name for name in left if name.startswith("net/")]) in (0, 2)
        recover()
        outcomes.append([OLD | mine, NEW | mine].index(visible(HOME)))
        publish(NEW)
        assert (visible(HOME), litter()) == (NEW | mine, [])
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


@pytest.mark.slow
def test_a_kill_during_the_recovery_is_recovered_too():
    publish(OLD)
    for count in each_cut(lambda: publish(NEW), kill, HOME, events={"os.rename"}):
        # The third rename is in the commit's first half, and the sixth in its second.
        for _ in each_cut(recover, kill, HOME, events={"os.rename", "os.remove"}) if count in (3, 6) else ():
            recover()
            assert visible(HOME) in (OLD, NEW)


@pytest.mark.slow
def test_the_recovery_replaces_no_file_that_the_user_has_put_there():
    publish(OLD)
    for _ in each_cut(lambda: publish(NEW), kill, HOME, events={"os.rename"}):
        (HOME / "plans/plan.json").write_text("mine")
        recover()
        assert (HOME / "plans/plan.json").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_commit(number):
    publish(OLD)
    for _ in each_cut(lambda: publish(NEW), sender(number), HOME, events={"os.rename"}):
        assert (visible(HOME), litter()) == (NEW, [])


@pytest.mark.slow
@pytest.mark.parametrize(("event", "name"), [("open", "b.onnx"), ("open", "leaving.json"), ("os.rename", None)])
def test_a_write_or_a_rename_that_fails_leaves_the_old_outputs(event, name):
    publish(OLD)
    for _ in each_cut(lambda: publish(NEW), full_disk, HOME, events={event}, of=name):
        assert (visible(HOME), litter()) == (OLD, [])


def test_a_subfolder_may_lie_on_another_file_system(monkeypatch):
    publish(OLD)
    (HOME / "net/notes.txt").write_text("mine")
    rename = Path.rename

    def within_one_disk(source, target):
        if (Path.cwd() / HOME / "net" in source.parents) != (Path.cwd() / HOME / "net" in Path(target).parents):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(source, target)

    with Publication() as publication:
        staged, staging = publication.within(HOME)
        (staged / "net").mkdir()
        (staged / "net/a.onnx").write_text("new")
        staging.withdraw(["net/gone.onnx"])
        monkeypatch.setattr(Path, "rename", within_one_disk)
        publication.commit()
    assert (visible(HOME / "net"), litter()) == ({"a.onnx": b"new", "notes.txt": b"mine"}, [])


def test_a_journal_leads_nowhere_outside_its_folder():
    (hidden := HOME / Staging.name_for("net")).mkdir(parents=True)
    journal = {"commit": "c", "peers": [], "departures": [["taken", "../net.toml"]], "last": {}}
    (hidden / "leaving.json").write_text(json.dumps(journal))
    recover()
    assert (Path("net.toml").exists(), visible(HOME)) == (True, {})


def test_commands_that_write_one_output_take_turns():
    threads = [threading.Thread(target=publish, args=[files]) for files in (OLD, NEW) * 2]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert visible(HOME) in (OLD, NEW)


@pytest.mark.parametrize("folder", [".", "a b", "../up", "/abs/olute"])
def test_a_staged_path_reads_as_the_user_spelt_it(folder):
    staged = Path(folder, Staging.name_for(""), "new")
    assert (final_path(staged), final_path(staged / "x")) == (Path(folder), Path(folder, "x"))


def graphs(name, seed, *files):
    (folder := Path(name)).mkdir()
    for file in files:
        if file.endswith(".onnx"):
            Path(write_model(folder, seed)).rename(folder / file)
        else:
            (folder / file).write_text(json.dumps({"release": seed}))
    return folder


@pytest.mark.parametrize("kind", ["plain", "link", "working folder"])
def test_an_earlier_conversion_leaves_the_folder_and_the_users_files_stay(kind, monkeypatch):
    old = graphs("v1", 1, "a.onnx", "b.onnx", "vocab.json", "notes.md").absolute()
    new = graphs("v2", 2, "a.onnx", "config.json").absolute()
    (real := Path("real").absolute()).mkdir(mode=0o750)
    Path("link").symlink_to(real)
    if kind == "working folder":
        monkeypatch.chdir(real)
    out = Path({"plain": "real", "link": "link", "working folder": "."}[kind])
    onnx_amp.convert(old, out)
    (out / "tokenizer.json").write_text("mine")
    app(["convert", str(new), "-o", str(out), "--json", str(out / "report.json")], standalone_mode=False)
    assert names_in(out) == names_in(real) == {"a.onnx", "config.json", "tokenizer.json", "report.json"}
    assert onnx_amp.Report.load(out / "report.json").files["model"].path == str(out)
    assert stat.S_IMODE(real.stat().st_mode) == 0o750


@pytest.mark.parametrize("doubt", ["edited", "no ledger"])
def test_a_graph_that_may_be_the_users_is_neither_removed_nor_left_in_the_new_model(doubt):
    onnx_amp.convert(graphs("v1", 1, "a.onnx", "b.onnx"), out := Path("out"))
    if doubt == "edited":
        (out / "b.onnx").write_text("mine")
    else:
        (out / GRAPHS_LEDGER).unlink()
    before = visible(out)
    with pytest.raises(InputError, match=r"holds b\.onnx"):
        onnx_amp.convert(graphs("v2", 2, "a.onnx"), out)
    assert visible(out) == before
    assert onnx_amp.convert("v1", out).report.passed


def test_the_weights_of_an_earlier_model_go_with_it():
    onnx.save(onnx.load("net.onnx"), "apart.onnx", save_as_external_data=True, location="apart.data")
    onnx_amp.convert("apart.onnx", HOME / "low.onnx")
    assert names_in(HOME) == {"low.onnx", "low.onnx.data"}
    onnx_amp.convert("net.onnx", HOME / "low.onnx")
    assert names_in(HOME) == {"low.onnx"}
    (HOME / "low.onnx.data").write_text("mine")
    onnx_amp.convert("net.onnx", HOME / "low.onnx")
    assert (HOME / "low.onnx.data").read_text() == "mine"


CONVERT = "convert net.onnx -o home/low.onnx --save-plan home/plan.json"


def test_a_failed_conversion_leaves_the_last_good_model_with_its_plan():
    failing = f"{CONVERT} --keep-nodes first --min-share 1".split()
    assert app(failing, standalone_mode=False) == 1
    assert names_in(HOME) == {"plan.json"}
    app(CONVERT.split(), standalone_mode=False)
    good = visible(HOME)
    assert app([*failing, "--json", "report.json"], standalone_mode=False) == 1
    assert visible(HOME) == good
    report = onnx_amp.Report.load("report.json")
    assert "home/plan.json is from an earlier run, and was left as it was." in report.warnings
    assert report.plan.nodes["first"].precision == "fp32"


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        CONVERT,
        "export net.onnx -o home/exported.onnx",
        "build net.onnx -o home/net.engine --shapes x:1x32",
    ],
)
def test_a_report_that_cannot_be_written_keeps_the_other_outputs_back(line, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr("onnx_amp.reports.write.render", lambda report, kind: full_disk())
        with pytest.raises(InputError, match=r"^Cannot write home/report\.json: No space"):
            app(f"{line} --json home/report.json".split(), standalone_mode=False)
    assert not HOME.exists()
    app(f"{line} --json home/report.json".split(), standalone_mode=False)
    assert ".staging" not in (HOME / "report.json").read_text()
    assert all(os.path.exists(entry.path) for entry in onnx_amp.Report.load(HOME / "report.json").files.values())
