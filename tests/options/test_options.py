"""An option is declared once, and then is the same as a keyword, as a flag and in a file."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import typer

import onnx_amp
from onnx_amp import InputError
from onnx_amp.cli.commands import app
from onnx_amp.options import declared as options
from onnx_amp.pipeline.cache import Cache
from onnx_amp.pipeline.recipes import Recipe
from tests.graphs import parse, saved
from tests.projects import RECIPE, write_project

DECLARED = {
    "bench": options.BenchOptions,
    "build": options.BuildOptions,
    "convert": options.ConvertOptions,
    "diagnose": options.DiagnoseOptions,
    "export": type("Export", (options.ExportOptions, options.DataOption), {}),
    "inspect": options.InspectOptions,
    "run": options.RunOptions,
    "validate": options.ValidateOptions,
}
SUBJECTS = {"model", "models", "output", "reference", "candidate", "source", "example_inputs"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path))
    monkeypatch.setenv("ONNX_AMP_CACHE", str(tmp_path / "cache"))
    Path("quick.toml").write_text('stages = ["export", "convert", "validate"]')


@pytest.mark.parametrize("name", DECLARED)
def test_keywords_and_declarations_agree(name):
    keywords = set(inspect.signature(getattr(onnx_amp, name)).parameters) - SUBJECTS
    assert keywords == set(DECLARED[name].declared())


@pytest.mark.parametrize("name", DECLARED)
def test_each_declaration_is_a_flag_of_its_command(name):
    command = typer.main.get_command(app).commands[name]
    flags = {each.name: "/".join([*each.opts, *each.secondary_opts]) for each in command.params}
    assert {key: option.flag for key, option in DECLARED[name].declared().items()}.items() <= flags.items()


# Each option of a recipe's table has two values here, which must not share a cache entry.
VALUES = {
    "precision": ("bf16", "fp16"),
    "level": ("O2", "OD"),
    "target": ("onnxruntime", "tensorrt"),
    "keep_ops": ("Relu", "MatMul"),
    "keep_nodes": ("first", "second"),
    "lower_ops": ("Softmax", "Relu"),
    "lower_nodes": ("softmax", "relu"),
    "io": ("low", "keep"),
    "accumulate": ("fp32", "auto"),
    "weights_only": (True, False),
    "state": ("a=state", "b=state"),
    "max_new_tokens": (4, 8),
    "policy": ("o2.toml", "od.toml"),
    "plan": ("o2.json", "od.json"),
    "input_range": ("x=-8:8", "x=-9:9"),
    "runtime": ("emulated", "auto"),
    "time_limit": (10, 20),
    "baseline": (True, False),
    "task": ("none", "sentence-similarity"),
    "max_drift": (0.02, 0.03),
    "metric": ("top1>=0.9", "top1>=0.8"),
    "stress": (True, False),
    "min_share": (0.5, 0.6),
    "shapes": ("x:4x32", "x:8x32"),
    "min_shapes": ("x:1x32", "x:2x32"),
    "opt_shapes": ("x:4x32", "x:8x32"),
    "max_shapes": ("x:16x32", "x:32x32"),
    "profiles": ("n=1:4:16", "n=1:4:32"),
    "flavor": ("rtx", "auto"),
    "workspace": (64, 128),
    "optimization_level": (1, 2),
    "tf32": (True, False),
    "timing_cache": ("one.cache", "other.cache"),
    "plugins": ("one.so", "other.so"),
    "hardware_compatibility": ("ampere+", "none"),
    "compute_capabilities": ("8.6", "8.9"),
}
TABLES = {"convert": options.ConvertTable, "budget": options.BudgetTable, "build": options.BuildTable}
# `save_plan` only names a copy of what the cache holds. The last test of this file covers it.
KEYED = [(table, name) for table in TABLES for name in TABLES[table].declared() if name != "save_plan"]


class LookedUpError(Exception):
    """Ends a run as it asks the cache for a stage. Its argument is the key."""


@pytest.mark.slow
@pytest.mark.parametrize(("table", "name"), KEYED)
def test_one_declaration_gives_a_keyword_a_flag_a_recipes_key_and_a_part_of_the_caches_key(table, name, monkeypatch):
    stage, get = "build" if table == "build" else "convert", Cache.get

    def stop_at_the_stage(cache, key, *others):
        if key.startswith(stage):
            raise LookedUpError(key)
        return get(cache, key, *others)

    def key_of(run, *arguments, **keywords):
        """Returns None if the run ends without asking the cache for the stage."""
        try:
            run(*arguments, **keywords)
        except LookedUpError as looked_up:
            return looked_up.args[0]

    monkeypatch.setattr(Cache, "get", stop_at_the_stage)
    # No flavour of TensorRT takes all of the options, and nothing is built here.
    monkeypatch.setattr("onnx_amp.pipeline.job.refuse_ignored", lambda *given: None)
    value, other = VALUES[name]
    write_files_for(name)
    recipe = 'source = "net.onnx"\n[samples]\ndata = "inputs.npz"\n'
    Path("bare.toml").write_text(recipe)
    Path("told.toml").write_text(f"{recipe}[{table}]\n{name} = {json.dumps(value)}")
    flag = TABLES[table].declared()[name].flag
    words = ["run", "bare.toml", flag if value is True else f"{flag}={value}"]

    key = key_of(onnx_amp.run, "bare.toml", **{name: value})
    assert key
    assert key_of(app, words, standalone_mode=False) == key
    assert key_of(onnx_amp.run, "told.toml") == key
    assert key_of(onnx_amp.run, "bare.toml", **{name: other}) != key


def write_files_for(name):
    """Writes the two files that the option's values name, or a model that has the states that they name."""
    if name == "state":
        text = """g (float[n,32] x, float[n,32] state) => (float[n,32] a, float[n,32] b) {
            a = Add(x, state) b = Sub(x, state) }"""
        saved(parse(text), "net.onnx")
    for file, level in zip(VALUES[name], ("O2", "OD"), strict=True):
        if name == "policy":
            Path(file).write_text(f'level = "{level}"')
        elif name == "plan":
            onnx_amp.convert("net.onnx", level=level, save_plan=file)
        elif name == "plugins":
            Path(file).write_text(file)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        *(({"max_drift": value}, "--max-drift: it must be a number") for value in (-1, np.nan, "0.1", True)),
        ({"min_share": 90}, "--min-share.*fraction"),
        ({"time_limit": -1}, "--time-limit"),
        ({"level": "O3"}, "--level.*OD, O1, O2"),
        ({"metric": "tpo1"}, "Did you mean 'top1'"),
        ({"metric": "absent.py:score"}, "absent.py"),
        ({"data": "typo.npz"}, "no file or folder"),
        ({"policy": "absent.toml"}, "absent.toml"),
        ({"plan": "inputs.npz"}, "inputs.npz"),
        ({"weights_only": True, "io": "low"}, "cannot be combined"),
        ({"max_shapes": "x:4xfour"}, "--max-shapes"),
        ({"workspace": 0}, "--workspace"),
        ({"plugins": "absent.so"}, "does not exist"),
        ({"compute_capabilities": "ada"}, "not a compute capability"),
        ({"hardware_compatibility": "ampere+", "flavor": "rtx"}, "ignores --hardware-compatibility"),
    ],
)
def test_run_checks_every_option_before_it_exports(mistake, cause, monkeypatch):
    monkeypatch.setattr(Recipe, "export", lambda *given: pytest.fail("it exported"))
    with pytest.raises(InputError, match=cause):
        onnx_amp.run("net.toml", **mistake)


def test_run_refuses_an_unknown_keyword():
    with pytest.raises(TypeError, match="keep_op"):
        onnx_amp.run("net.toml", keep_op="Relu")


def test_the_callers_lists_add_to_the_recipes_and_other_values_replace():
    Path("net.toml").write_text(RECIPE + '[convert]\nkeep_nodes = "first"\nprecision = "bf16"\ntime_limit = 0')
    report = onnx_amp.run("net.toml", keep_nodes="second", precision="fp16", shapes="x:8x32", workspace=64)
    assert (report.plan.precision, report.summary.low_macs) == ("fp16", 0)
    built = report.engine.manifest
    assert (built.profile["x"].min, built.profile["x"].max, built.settings.workspace_mib) == ([8, 32], [8, 32], 64)


def test_a_cached_run_still_saves_the_plan_and_shows_the_baseline():
    for name in "first.json", "second.json":
        report = onnx_amp.run("net.toml", pipeline="quick.toml", save_plan=name, baseline=True)
        assert report.baseline.passed
        assert onnx_amp.Plan.load(name) == report.plan
    assert report.stages[1].outcome == "cached"
