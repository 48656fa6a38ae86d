import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from onnx_amp import progress
from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError
from onnx_amp.outputs.staging import locked
from onnx_amp.pipeline.cache import Cache, StageOutput
from onnx_amp.pipeline.cache_keys import cache_key
from onnx_amp.reports.report import Report


def fetch(cache, out, name="entry", content=b"weights", status=Status.PASSED):
    """Whether it was a hit, and the file that is in `out` afterwards."""

    def make():
        out.mkdir(exist_ok=True)
        (out / "model.onnx").write_bytes(content)
        checks = [Check(name="drift", status=status, detail="small")]
        return StageOutput(Report(command="convert", model="m", checks=checks), [out / "model.onnx"])

    made, hit = cache.get(name, out, make)
    assert made.report.checks[0].detail == "small"
    return hit, (out / "model.onnx").read_bytes()


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def test_an_entry_serves_another_folder_whatever_became_of_the_first(cache, tmp_path):
    assert fetch(cache, tmp_path / "a") == (False, b"weights")
    (tmp_path / "a/model.onnx").write_bytes(b"edited")
    assert fetch(cache, tmp_path / "b", content=b"other") == (True, b"weights")


@pytest.mark.parametrize("name", ["model.onnx", "result.json", "entry.json"])
@pytest.mark.parametrize("damage", ["removed", "emptied", "altered"])
def test_a_damaged_entry_is_made_again(cache, tmp_path, name, damage):
    fetch(cache, tmp_path / "out")
    path = cache.folder / "stages/entry" / name
    if damage == "removed":
        path.unlink()
    else:
        altered = path.read_bytes().replace(b"small", b"large").replace(b"weights", b"weighty")
        path.write_bytes(altered.replace(b'"model.onnx"', b'"../model.onnx"') if damage == "altered" else b"")

    assert fetch(cache, tmp_path / "out") == (False, b"weights")
    assert "damaged" in cache.warnings[0]
    assert fetch(cache, tmp_path / "out") == (True, b"weights")


def test_what_a_killed_run_left_is_not_an_entry(cache, tmp_path):
    (cache.folder / "stages/entry.partial").mkdir(parents=True)
    (cache.folder / "stages/entry.partial/model.onnx").write_bytes(b"wei")
    assert fetch(cache, tmp_path / "out") == (False, b"weights")
    assert [path.name for path in cache.folder.glob("stages/*")] == ["entry"]


def test_a_failure_is_not_kept(cache, tmp_path):
    fetch(cache, tmp_path / "out", status=Status.FAILED)
    assert fetch(cache, tmp_path / "out", content=b"better") == (False, b"better")


def test_refresh_replaces_the_entry(cache, tmp_path):
    fetch(cache, tmp_path / "out")
    assert fetch(Cache(cache.folder, refresh=True), tmp_path / "out", content=b"new") == (False, b"new")
    assert fetch(cache, tmp_path / "out") == (True, b"new")


def test_a_second_run_waits_for_the_first_and_takes_its_result(cache, tmp_path):
    waiting = threading.Event()

    def display(description, total):
        waiting.set()
        return nullcontext()

    def second():
        with progress.shown_on(display):
            return fetch(Cache(cache.folder), tmp_path / "b", content=b"second")

    def make():
        results.append(pool.submit(second))
        assert waiting.wait(60)
        (tmp_path / "model.onnx").write_bytes(b"first")
        checks = [Check(name="drift", status=Status.PASSED, detail="small")]
        return StageOutput(Report(command="convert", model="m", checks=checks), [tmp_path / "model.onnx"])

    results = []
    with ThreadPoolExecutor() as pool:
        cache.get("entry", tmp_path, make)
    assert results[0].result() == (True, b"first")


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file")
    assert fetch(cache, tmp_path / "out") == (False, b"weights")
    assert "cannot be written" in cache.warnings[0]


def test_eviction_takes_the_oldest_entries_that_nobody_is_using(cache, tmp_path):
    for name in ["ours", "held", "old", "recent"]:
        fetch(cache, tmp_path / "out", name, bytes(100_000))
    later = Cache(cache.folder, limit=350_000)
    fetch(later, tmp_path / "out", "ours")
    for age, name in enumerate(["ours", "held", "old", "recent"]):
        os.utime(cache.folder / "stages" / name, (age, age))
    (cache.folder / "stages/mine").mkdir()
    os.utime(cache.folder / "stages/mine", (0, 0))

    with locked(cache.folder / "locks/held.lock", "nobody"):
        later.evict()
    assert {path.name for path in cache.folder.glob("stages/*")} == {"ours", "held", "recent", "mine"}


def test_a_size_limit_that_is_no_number_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_AMP_CACHE_GB", "20GB")
    with pytest.raises(InputError, match="ONNX_AMP_CACHE_GB"):
        Cache(tmp_path)


def test_a_key_follows_a_files_content_and_not_its_name(tmp_path):
    for name, content in (("a", "same"), ("b", "same"), ("c", "other")):
        (tmp_path / name).write_text(content)
    a, b, c = (cache_key("convert", {"policy": tmp_path / name}) for name in "abc")
    assert a == b != c
