"""A run removes or replaces only what an earlier run recorded as its own."""

import json
import shutil
from pathlib import Path

import pytest

from onnx_amp import InputError, Report, run
from tests.projects import SHIPPABLE, names_in, write_model, write_project

OUT = Path("out")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path))
    Path("quick.toml").write_text('stages = ["export", "convert", "validate", "package"]')


def deploy(out=OUT, **options):
    return run("net.toml", pipeline="quick.toml", out=out, cache=False, **options)


def mine(name):
    (path := OUT / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


@pytest.mark.parametrize(
    "name",
    [
        "model.onnx",
        "model.onnx.data",
        "model.fp16.engine",
        "plan.json",
        "report.json",
        "triton/net/config.pbtxt",
        "triton/net/1/model.onnx/weights",
    ],
)
def test_a_file_of_the_users_under_one_of_our_names_stops_the_run(name):
    path = mine(name)
    for _ in range(2):  # the first refusal must not make it ours
        with pytest.raises(InputError, match="no earlier run wrote"):
            deploy()
    assert path.read_text() == "mine"


def test_what_the_user_adds_outlives_passes_failures_and_false_starts():
    deploy()
    added = ["model.bf16.onnx", "triton/.DS_Store", "triton/other/1/model.onnx", "triton/net/2/model.onnx"]
    paths = [mine(name) for name in added]
    assert any("also holds 2" in warning for warning in deploy().warnings)
    assert not deploy(min_share=1, keep_nodes="first").passed
    assert not (OUT / "triton/net/1").exists()
    with pytest.raises(InputError):
        deploy(data="typo.npz")
    assert [path.read_text() for path in paths] == ["mine"] * len(paths)


@pytest.mark.parametrize("name", ["plan.json", "triton/net/config.pbtxt"])
def test_an_output_that_was_edited_is_set_aside(name):
    for kept_as in f"{name}.edited", f"{name}.edited1":
        deploy()
        mine(name)
        assert any(Path(kept_as).name in warning for warning in deploy().warnings)
        assert (OUT / kept_as).read_text() == "mine" != (OUT / name).read_text()


@pytest.mark.parametrize(
    "mistake",
    [
        {"precision": "bf16"},
        {"max_drift": -1},
        {"policy": "absent.toml"},
        {"junit": "."},
    ],
)
def test_a_refused_run_leaves_no_earlier_verdict(mistake):
    deploy()
    mine("model.bf16.onnx")
    with pytest.raises(InputError):
        deploy(**mistake)
    assert Report.load(OUT / "report.json").verdict == "blocked"
    assert not names_in(OUT) & SHIPPABLE
    assert deploy().passed


def test_a_folder_that_was_moved_and_lost_its_hidden_files_is_still_ours():
    deploy("elsewhere")
    shutil.copytree("elsewhere", OUT, ignore=shutil.ignore_patterns(".*"))
    write_model(Path(), seed=2)
    assert deploy().passed
    assert not list(OUT.rglob("*.edited"))


def test_a_copy_of_a_report_claims_nothing():
    deploy("elsewhere")
    theirs = mine("model.onnx")
    shutil.copy("elsewhere/report.json", OUT)
    with pytest.raises(InputError, match="no earlier run wrote"):
        deploy()
    assert theirs.read_text() == "mine"
    assert Report.load(OUT / "report.json").passed


def test_a_report_asked_for_by_name_may_replace_a_file():
    mine("report.json")
    assert deploy(json=OUT / "report.json").passed
    assert deploy().passed


def test_a_ledger_reaches_nothing_outside_its_folder():
    deploy()
    outside = {"../inputs.npz": None, str(Path("quick.toml").absolute()): None}
    ledger = json.loads((OUT / ".onnx_amp.json").read_text())
    (OUT / ".onnx_amp.json").write_text(json.dumps({"files": ledger["files"] | outside}))
    assert deploy().passed
    assert all(path.exists() for path in (Path("inputs.npz"), Path("quick.toml")))


def test_a_file_that_the_user_adds_during_the_run_is_not_replaced():
    def add_a_file(reference, candidate):
        mine("triton/net/config.pbtxt")
        return 0.0

    with pytest.raises(InputError, match="no earlier run wrote"):
        deploy(metric=add_a_file)
    assert (OUT / "triton/net/config.pbtxt").read_text() == "mine"
    assert (names_in(OUT), Report.load(OUT / "report.json").verdict) == ({"report.json", "triton"}, "blocked")


@pytest.mark.parametrize("edit", [lambda text: text + " ", str.upper], ids=["longer", "as long"])
def test_an_edit_is_kept_when_the_ledger_is_damaged(edit):
    deploy()
    (OUT / ".onnx_amp.json").write_text("")
    plan = OUT / "plan.json"
    plan.write_text(edited := edit(plan.read_text()))
    assert deploy().passed
    assert [path.read_text() for path in OUT.rglob("*.edited")] == [edited]


@pytest.mark.parametrize("name", ["triton/net/config.pbtxt", ".onnx_amp.json"])
def test_a_report_may_not_take_the_place_of_a_file_that_is_yet_to_come(name):
    with pytest.raises(InputError, match="another output"):
        deploy(json=OUT / name)


def test_a_report_that_cannot_be_written_leaves_no_pass_in_the_others():
    deploy(junit="junit.xml")
    passed = Path("junit.xml").read_text()
    with pytest.raises(InputError, match="Cannot write"):
        deploy(junit="junit.xml", json="/proc/report.json")
    assert Path("junit.xml").read_text() != passed


def test_metrics_from_an_iterator_count():
    assert not deploy(metric=iter(["max-error<=1e-9"]), time_limit=0).passed


def test_an_empty_string_leaves_a_path_or_a_switch_unset():
    assert deploy(refresh="", timing_cache="", compare="").passed


def visible(folder=OUT):
    files = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {str(name): path.read_bytes() for name, path in files.items() if not name.parts[0].startswith(".")}


def fail():
    return deploy(min_share=1, keep_nodes="first")


def test_the_last_good_outputs_outlive_failures_and_go_with_the_next_pass():
    deploy(save_plan="saved.json")
    good, plan = visible(), Path("saved.json").read_text()
    write_model(Path(), seed=2)
    failed = deploy(min_share=1, keep_nodes="first", save_plan="saved.json")
    assert failed.files["last_good"].path == str(OUT / ".last-good")
    assert any("out/.last-good" in warning for warning in failed.warnings)
    with pytest.raises(InputError) as refused:
        deploy(data="typo.npz")
    assert "out/.last-good" in refused.value.__notes__[0]
    with pytest.raises(TypeError):
        deploy(max_drfit=1)
    assert not fail().passed
    assert (visible(OUT / ".last-good"), Path("saved.json").read_text()) == (good, plan)
    assert not names_in(OUT) & SHIPPABLE

    assert "last_good" not in deploy().files
    assert [path.name for path in OUT.glob(".*")] == [".onnx_amp.json"]


def test_a_first_failure_claims_no_last_good_outputs():
    for _ in range(2):
        assert "last_good" not in fail().files
    assert not (OUT / ".last-good").exists()


def test_the_last_good_package_is_whole_although_a_file_of_it_was_edited():
    deploy()
    mine("triton/net/config.pbtxt")
    good = visible()
    fail()
    assert visible(OUT / ".last-good") == good
    assert (OUT / "triton/net/config.pbtxt.edited").read_text() == "mine"


def test_an_input_among_the_outputs_stays_and_the_other_reports_go():
    deploy(junit=OUT / "report.xml")
    good = visible()
    with pytest.raises(InputError, match="is an input"):
        deploy(compare=OUT / "report.json")
    assert visible() == {name: content for name, content in good.items() if name != "report.xml"}
    fail()
    with pytest.raises(InputError, match="is an input"):
        deploy(compare=OUT / ".last-good/report.json")
    assert visible(OUT / ".last-good") == good


def test_a_ledger_of_the_first_release_is_understood():
    """It has only `files`, and one of a killed run has names with no digest."""
    deploy()
    good, ledger = visible(), OUT / ".onnx_amp.json"
    ledger.write_text(json.dumps({"version": 1, "files": json.loads(ledger.read_text())["files"]}))
    fail()
    assert visible(OUT / ".last-good") == good

    files = json.loads(ledger.read_text())["files"] | {"model.fp16.onnx": None, "model.fp16.engine": None}
    ledger.write_text(json.dumps({"version": 1, "files": files}))
    mine("model.fp16.onnx")
    assert deploy().passed
    assert [path.read_text() for path in OUT.rglob("*.edited")] == ["mine"]


def test_no_published_file_names_the_staging_folder():
    for _ in range(2):  # The second run is served by the cache.
        report = run("net.toml", pipeline="quick.toml", out="my out", cache_dir="cache", html="my out/page.html")
        assert all(Path(entry.path).exists() for entry in report.files.values())
        assert not [name for name, content in visible(Path("my out")).items() if b".staging" in content]
    assert report.export.path == "my out/model.onnx"


@pytest.mark.parametrize("suffix", ["onnx", "toml"])
def test_two_models_of_one_name_keep_their_own_default_folders(suffix):
    def folder_of(model):
        report = run(f"{model}/net.{suffix}", pipeline="quick.toml", data="inputs.npz", cache=False)
        return str(Path(report.files["report"].path).parent)

    models = {"cats": "build/net", "dogs": "build/dogs-net", "old/dogs": "build/dogs-net-"}
    for model in models:
        Path(model).mkdir(parents=True)
        write_project(Path(model))
    first = {model: folder_of(model) for model in models}
    assert len(set(first.values())) == 3
    assert all(first[model].startswith(folder) for model, folder in models.items())
    Path("build/net").rename("cats.out")
    assert folder_of("dogs") == first["dogs"]
    assert folder_of("cats") == "build/net"


def test_a_recipe_shares_its_sources_folder_and_a_listed_one_always_has_its_own_name():
    Path("models").mkdir()
    Path("models/net.toml").write_text('source = "other/net.onnx"\n[samples]\ndata = "../inputs.npz"')
    Path("models/other").mkdir()
    write_model(Path("models/other"))
    for model in "net.onnx", "net.toml", "net":
        assert run(model, pipeline="quick.toml", data="inputs.npz", cache=False).passed
    assert names_in(Path("build")) == {"net"}


def test_a_model_of_the_same_size_is_not_taken_for_the_runs_when_the_ledger_is_lost():
    deploy()
    (OUT / ".onnx_amp.json").unlink()
    edited = (OUT / "model.onnx").read_bytes()[::-1]
    (OUT / "model.onnx").write_bytes(edited)
    assert deploy().passed
    assert [path.read_bytes() for path in OUT.rglob("*.edited")] == [edited]
