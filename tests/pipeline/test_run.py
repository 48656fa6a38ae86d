"""The gate's rules, in process. Where a GPU is plugged in it is a double, and its figures measure nothing."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.files import sha256
from onnx_amp.pipeline import stages
from onnx_amp.pipeline.run import run
from onnx_amp.reports.report import Report
from onnx_amp.runtimes.results import Narrowed
from onnx_amp.runtimes.tensorrt import audit, library
from tests.graphs import normal, parse, saved, weight
from tests.projects import RECIPE, SHIPPABLE, names_in, outcomes, write_model, write_project
from tests.runtimes.doubles import nvml, tensorrt
from tests.runtimes.doubles.onnxruntime import Provider

OUT = Path("build/net")
QUICK = 'stages = ["export", "convert", "validate", "package"]\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path))
    monkeypatch.setenv("ONNX_AMP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    nvml.unplug(monkeypatch)
    Path("quick.toml").write_text(QUICK)


@pytest.fixture
def gpu(monkeypatch):
    from onnx_amp.operations.bench import bench

    monkeypatch.setitem(bench.__kwdefaults__, "warmup", 0)
    monkeypatch.setitem(bench.__kwdefaults__, "duration", 0)
    return tensorrt.Machine(monkeypatch)


def quick(model="net.toml", **options):
    """Packages without an engine, which is most of a run's time."""
    return run(model, pipeline="quick.toml", **options)


def speed_up(report):
    return next(check.detail for check in report.checks if check.name == "speed-up")


@pytest.mark.slow
def test_with_a_gpu_deploy_runs_the_engine_times_it_and_packages(gpu):
    gpu.seconds |= {"fp32": 0.003, "fp16": 0.002}
    report = run("net.toml", pipeline="deploy")
    assert (report.verdict, set(outcomes(report).values())) == ("passed", {"done"})
    assert speed_up(report).startswith("1.50x")
    assert "Double Ada" in report.validation.runtime
    assert "emulated" in report.prediction.runtime.lower()
    assert {"drift of y", "engine drift of y", "speed-up"} <= {check.name for check in report.checks}
    assert json.loads((OUT / "triton/net/manifest.json").read_text())["engine_was_run"] is True

    again = run("net.toml", pipeline="deploy", out="elsewhere")
    assert [name for name, outcome in outcomes(again).items() if outcome != "cached"] == ["export", "package"]
    assert "--saveEngine=elsewhere/model.fp16.engine" in shlex.split(again.engine.trtexec)


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "told"), [(0.008, "0.50x"), (0.004, "1.00x"), (0.0038, "1.05x")])
def test_an_engine_that_is_not_fast_enough_is_withdrawn(gpu, seconds, told):
    gpu.seconds |= {"fp32": 0.004, "fp16": seconds}
    report = run("net.toml", pipeline="deploy", allow_emulated=True)
    assert (report.exit_status, outcomes(report)["bench"]) == (1, "failed")
    assert speed_up(report).startswith(told)
    assert not names_in(OUT) & SHIPPABLE


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "status", "told"), [(0.001, 0, "2.00x the FP16"), (0.004, 1, "0.50x the FP16")])
def test_an_8_bit_engine_must_beat_fp16_and_not_only_fp32(gpu, seconds, status, told):
    gpu.seconds |= {"fp32": 0.008, "fp16": 0.002, "int8": seconds}
    saved(parse("g (float[8,32] x) => (float[8,32] y) { y = MatMul(x, w) }", w=weight(32, 32)), Path("layer.onnx"))
    np.savez("rows.npz", x=normal(4, 8, 32))
    report = run("layer.onnx", pipeline="deploy", precision="int8", data="rows.npz", max_drift=0.1)
    assert (report.exit_status, speed_up(report)[: len(told)]) == (status, told)
    assert report.engine.beside_fp16.fp16.weight_bytes > report.engine.beside_fp16.own.weight_bytes


@pytest.mark.slow
def test_a_budget_that_only_fp32_meets_does_not_slip_through_with_no_gpu():
    report = run("net.toml", pipeline="deploy", allow_emulated=True, max_drift=1e-9)
    assert (report.exit_status, report.summary.low_macs) == (1, 0)
    assert not names_in(OUT) & SHIPPABLE


@pytest.mark.slow
def test_a_narrowed_node_fails_the_audit(monkeypatch):
    real = audit.verdict

    def verdict(found, plan):
        found.narrowed.append(Narrowed(node="softmax", kernel="k", evidence="writes FP16"))
        return real(found, plan)

    monkeypatch.setattr(audit, "verdict", verdict)
    report = run("net.toml", pipeline="deploy", allow_emulated=True)
    assert (report.exit_status, outcomes(report)["audit"]) == (1, "failed")
    assert not names_in(OUT) & SHIPPABLE


def test_with_no_tensorrt_convert_goes_on_and_deploy_is_blocked(monkeypatch):
    monkeypatch.setattr(library, "installed", lambda flavor: False)
    report = run("net.toml")
    assert (report.verdict, outcomes(report)["build"]) == ("passed", "not run")
    assert "TensorRT is not installed" in next(c.detail for c in report.checks if c.name == "build")
    assert names_in(OUT) == {"model.onnx", "model.fp16.onnx", "plan.json", "report.json"}
    assert run("net.toml", pipeline="deploy").exit_status == 3
    assert run("net.toml", pipeline="deploy", allow_emulated=True).files["package"]


def deploy_with_a_determinant(**options):
    """ONNX Runtime has Det, and TensorRT has not."""
    text = "g (float[n,2,2] x) => (float[n,2,2] y, float[n] d) { y = MatMul(x, w) d = Det(x) }"
    model = saved(parse(text, w=weight(2, 2)), Path("det.onnx"))
    return run(model, pipeline="deploy", data={"x": normal(16, 2, 2)}, out="out", **options)


@pytest.mark.slow
def test_a_model_for_onnx_runtime_is_packaged_although_tensorrt_refuses_it():
    report = deploy_with_a_determinant(target="onnxruntime", allow_emulated=True)
    assert (report.verdict, outcomes(report)["build"]) == ("passed", "not run")
    assert "does not implement Det" in next(check.detail for check in report.checks if check.name == "build")
    assert Path("out/triton/det/1/model.onnx").is_file()
    assert "'validate-engine' did not run" in deploy_with_a_determinant(target="onnxruntime").stop.message
    with pytest.raises(InputError, match="does not implement Det"):
        deploy_with_a_determinant(target="both", allow_emulated=True)


@pytest.mark.slow
def test_with_a_gpu_such_a_model_is_judged_on_onnx_runtime(monkeypatch):
    Provider(monkeypatch)
    report = deploy_with_a_determinant(target="onnxruntime")
    assert (report.verdict, outcomes(report)["validate-engine"]) == ("passed", "done")
    assert "CUDA on Double Ada" in report.validation.runtime


@pytest.mark.slow
def test_with_no_samples_nothing_is_called_validated():
    report = run("net.onnx")
    assert (report.verdict, report.exit_status, outcomes(report)["validate"]) == ("unchecked", 0, "not run")
    blocked = run("net.onnx", pipeline="deploy", allow_emulated=True)
    assert (blocked.verdict, blocked.exit_status) == ("blocked", 2)
    assert "--data" in blocked.stop.message
    assert "triton" not in names_in(OUT)
    with pytest.raises(InputError, match="data"):
        run("net.onnx", max_drift=1e-3)


@pytest.mark.slow
def test_the_cache_follows_weights_samples_and_options():
    def converted_again(**options):
        return outcomes(quick(**options))["convert"] == "done"

    assert converted_again()
    assert not converted_again()
    write_model(Path())
    assert not converted_again(), "the same bytes, written later"
    write_model(Path(), seed=2)
    assert converted_again()
    np.savez("inputs.npz", x=normal(16, 32, seed=5))
    assert converted_again()
    assert converted_again(max_drift=5e-3)
    assert converted_again(refresh=True)
    assert converted_again(cache=False)
    assert converted_again(cache_dir="another")
    assert not converted_again()


def test_the_cache_follows_a_policy_file():
    Path("net.toml").write_text(RECIPE + '[convert]\npolicy = "policy.toml"')
    for node in ("first", "second"):
        Path("policy.toml").write_text(f'keep_nodes = ["{node}"]')
        assert quick().plan.nodes[node].precision == "fp32"


def test_a_users_metric_is_never_cached():
    assert quick(metric=lambda reference, candidate: 0.0).passed
    assert not quick(metric=lambda reference, candidate: 1.0).passed


@pytest.mark.slow
def test_a_changed_budget_does_not_export_again():
    import torch

    torch.export.save(torch.export.export(torch.nn.Linear(32, 8), (torch.ones(2, 32),)), "net.pt2")
    Path("own.toml").write_text('source = "net.pt2"')
    assert outcomes(quick("own.toml", data="random"))["export"] == "done"
    again = outcomes(quick("own.toml", data="random", max_drift=5e-3))
    assert (again["export"], again["convert"]) == ("cached", "done")


def test_a_package_that_rests_on_noise_says_so():
    quick(data="random")
    assert "synthetic inputs" in (OUT / "triton/net/manifest.json").read_text()


def test_limits_come_from_the_caller_then_the_recipe_then_the_pipeline_and_metrics_add_up():
    def limits(**options):
        return {check.name: check.limit for check in quick(**options).validation.checks}

    Path("quick.toml").write_text(QUICK + '[budget]\nmax_drift = 0.04\nmetric = "top1>=0.5"')
    assert limits()["drift of y"] == 0.04
    Path("net.toml").write_text(RECIPE + "[budget]\nmax_drift = 0.03")
    assert limits()["drift of y"] == 0.03
    found = limits(max_drift=0.02, metric="cosine>=0.9")
    assert (found["drift of y"], found["top1 of y"], found["cosine of y"]) == (0.02, 0.5, 0.9)


def test_a_model_that_is_not_mixed_enough_fails():
    Path("net.toml").write_text(RECIPE + '[convert]\nkeep_nodes = ["first"]')
    assert quick(min_share=0.9).exit_status == 1
    assert not names_in(OUT) & SHIPPABLE


def test_another_precision_replaces_the_last_runs_files_and_spares_the_users():
    quick()
    (OUT / "report.md").write_text("my notes")
    quick(precision="bf16")
    assert names_in(OUT) == {
        "model.onnx",
        "model.bf16.onnx",
        "plan.json",
        "report.json",
        "report.md",
        "triton",
    }


@pytest.mark.parametrize("name", ["model.onnx", "model.fp16.onnx", "model.bf16.onnx"])
@pytest.mark.parametrize("through_recipe", [False, True])
def test_the_source_is_never_overwritten(name, through_recipe):
    digest = sha256(Path("net.onnx").rename(name))
    Path("net.toml").write_text(RECIPE.replace("net.onnx", name))
    with pytest.raises(InputError, match="is an input of this run"):
        quick("net.toml" if through_recipe else name, out=".")
    assert sha256(name) == digest


def everything():
    return {path: sha256(path) for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"compare": OUT / "report.json"}, "is an input of this run"), ({"out": "net.onnx"}, "it is a file")],
)
def test_a_folder_that_holds_an_input_or_is_not_named_does_not_change(options, cause):
    quick()
    before = everything()
    with pytest.raises(InputError, match=cause):
        quick(**options)
    assert everything() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json": "inputs.npz"}, "would overwrite"),
        ({"html": "net.toml"}, "would overwrite"),
        ({"junit": OUT / "plan.json"}, "another output"),
    ],
)
def test_a_clash_of_paths_blocks_the_run_and_costs_no_file(options, cause):
    quick()
    before = everything()
    with pytest.raises(InputError, match=cause):
        quick(**options)
    assert Report.load(OUT / "report.json").verdict == "blocked"
    after = everything()
    for path, digest in before.items():
        assert after[OUT / ".last-good" / path.relative_to(OUT) if path.is_relative_to(OUT) else path] == digest


@pytest.mark.parametrize("broken", ["net.toml", "net.onnx", "inputs.npz", "quick.toml"])
def test_bad_input_replaces_the_last_verdict_and_package(broken):
    quick()
    Path(broken).write_text("not what it was")
    with pytest.raises(InputError, match=broken):
        quick(junit="junit.xml")
    assert Report.load(OUT / "report.json").exit_status == 2
    assert 'errors="1"' in Path("junit.xml").read_text()
    assert not names_in(OUT) & SHIPPABLE


def test_a_crash_is_reported_and_is_no_verdict(monkeypatch):
    monkeypatch.setattr(stages, "package", lambda *given, **named: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        quick()
    report = Report.load(OUT / "report.json")
    assert (report.verdict, report.exit_status, outcomes(report)["package"]) == ("blocked", 70, "failed")


def test_a_comparison_that_compares_nothing_blocks():
    earlier = quick()
    earlier.summary, earlier.validation.emulated = None, False
    Path("earlier.json").write_text(earlier.model_dump_json())
    assert quick(compare="earlier.json").exit_status == 2
    assert "triton" not in names_in(OUT)


@pytest.mark.slow
def test_a_recipe_gives_the_builder_its_settings():
    settings = 'workspace = 256\noptimization_level = 1\ntf32 = true\ntiming_cache = "t.cache"\n'
    Path("net.toml").write_text(f"{Path('net.toml').read_text()}{settings}compute_capabilities = [8.9]\n")
    used = run("net.toml").engine.manifest.settings
    assert (used.workspace_mib, used.optimization_level, used.tf32) == (256, 1, True)
    assert (used.timing_cache, used.compute_capabilities) == ("t.cache", ["8.9"])
    assert outcomes(run("net.toml"))["build"] == "cached"
