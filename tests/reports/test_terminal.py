import re

import pytest

from onnx_amp.checks import Check, Status
from onnx_amp.formats.plan import Decision, Plan, Rule
from onnx_amp.options.choices import Precision
from onnx_amp.reports.reasons import fp32_reasons
from onnx_amp.reports.report import FileEntry, Report
from onnx_amp.runtimes.results import Environment, Gpu, Narrowed, Observation
from onnx_amp.text import percent, visible
from tests.reports.examples import GPU, HOSTILE, engine, full_report, shown, summary, timings, validation


def words(report, verbose=False):
    return re.sub(r" +", " ", shown(report, verbose))


def test_verbose_gives_the_details_and_ends_with_the_verdict():
    text = words(full_report(), verbose=True)
    assert "FP16: 99.0% of multiply-accumulates, 50.0% of weight bytes; 2 casts" in text
    assert "Kept FP32 4 Softmax 'net' reaches 70,000 (and the like)" in text
    assert "source 102.0 MB net" in text
    assert text.splitlines()[-1] == words(full_report()).splitlines()[0]


def test_a_cache_does_not_push_the_first_output_out_of_sight():
    report = full_report()
    report.validation = validation(1e-4)
    report.validation.outputs += [validation(step * 1e-4, name=f"present.{step}").outputs[0] for step in range(2, 60)]
    assert re.search(r"Drift logits .*\n present.59 .*\n present.58 .*\n 56 more outputs", words(report, True))


def test_a_pass_is_not_diagnosed_and_a_failure_is():
    assert "Diagnosis" not in shown(full_report())
    assert "remedy --keep-nodes net" in words(full_report(drift=0.5))


@pytest.mark.parametrize(("verbose", "most"), [(False, 24), (True, 45)])
def test_its_length_does_not_grow_with_the_graph(verbose, most):
    assert shown(full_report(nodes=10_000), verbose).count("\n") == shown(full_report(), verbose).count("\n") < most


@pytest.mark.parametrize("width", [40, 80])
@pytest.mark.parametrize("verbose", [False, True])
def test_it_fits_a_terminal(width, verbose):
    table = shown(full_report(drift=0.5), verbose, force_terminal=True, width=width).splitlines()
    assert max(map(len, table)) <= width


def test_a_log_gets_paths_whole():
    path = "folder/" * 30 + "model.onnx"
    assert path in shown(Report(command="convert", model="m", files={"model": FileEntry(path=path)}), width=80)


@pytest.mark.parametrize("verbose", [False, True])
def test_names_are_neither_markup_nor_control_sequences(verbose):
    text = shown(full_report(HOSTILE, drift=0.5), verbose)
    assert visible(HOSTILE) in text
    assert all(character.isprintable() or character == "\n" for character in text)


def test_many_passes_are_folded_and_no_failure_is():
    checks = [Check(name=f"output{n}", status=Status.PASSED, detail="") for n in range(50)]
    checks += [Check(name=f"last{n}", status=Status.FAILED, detail="too far") for n in range(30)]
    report = Report(command="validate", model="m", checks=checks)
    text = words(report)
    assert text.startswith("FAILED Do not ship it. last0: too far. And 29 more failed checks.")
    assert all(f"failed last{n} too far" in text for n in range(1, 30))
    assert "50 other checks passed, which --verbose lists." in text
    assert words(report, verbose=True).count("passed output") == 50


def test_a_check_names_its_runtime_only_if_that_is_another():
    measured = validation(1e-3)
    details = {"same": f"fine ({measured.runtime})", "other": "fine (a GPU)"}
    checks = [Check(name=name, status=Status.PASSED, detail=detail) for name, detail in details.items()]
    text = words(Report(command="validate", model="m", checks=checks, validation=measured), verbose=True)
    assert f"Runtime: {measured.runtime}" in text
    assert "passed same fine\n passed other fine (a GPU)" in text


def test_inspect_lists_ops_and_gives_no_verdict():
    lines = shown(Report(command="inspect", model="m", summary=summary())).splitlines()
    assert [line.split() for line in lines[1:5]] == [
        ["Op", "FP16", "FP32", "Other"],
        ["Conv", "3"],
        ["Shape", "2"],
        ["Softmax", "1"],
    ]
    assert [line.split()[:2] for line in lines[5:]] == [["The", "columns"], ["Terms", "multiply-accumulate"]]


def test_the_baseline_stands_beside_ours():
    report = full_report()
    report.baseline, report.baseline_summary = validation(float("inf")), summary(1000)
    assert "onnx_amp 1.00e-03 99.0% passed" in words(report)
    assert "onnxconverter-common infinite 100% failed" in words(report)
    report.baseline, report.baseline_error = None, "it does not load"
    assert "gave no usable model: it does not load" in words(report)


def test_build_shows_the_audit_and_the_trtexec_line():
    built = engine()
    built.audit.narrowed = [Narrowed(node="head", kernel="x0", evidence="stores FP16 weights")]
    text = words(Report(command="build", model="m", engine=built), verbose=True)
    assert "20 kernels (20 in FP16), 2 fused attention blocks, 54.0 MB of weights" in text
    assert "head x0 stores FP16 weights" in text
    assert "x 1x8 4x8 16x8" in text
    assert "trtexec --shapes=x" in text


def test_bench_names_its_gpu():
    text = words(Report(command="bench", model="m", timings=timings()))
    assert "model.fp16.engine FP16 1.000 1.100 1,000.0 0.200 2.00x" in text
    assert GPU in text


def test_doctor_gives_remedies():
    environment = Environment(
        platform="Linux",
        versions={"onnx": "1.24"},
        driver="580",
        gpus=[Gpu(index=0, name="Test GPU", compute_capability=(8, 9), memory_bytes=None)],
        flavor=None,
        findings=[Observation(topic="TensorRT", ok=False, detail="not installed", remedy="Install it.")],
    )
    text = words(Report(command="doctor", model="", environment=environment))
    assert all(part in text for part in ("onnx 1.24", "0 Test GPU 8.9", "not installed", "Install it."))


def test_reasons_fold_over_figures_and_names_strongest_rule_first():
    reasons = [
        (Rule.PROPAGATION, "its neighbours are FP32"),
        (Rule.PROPAGATION, "its neighbours are FP32"),
        (Rule.RANGE, "'a' reaches 7.1e4"),
        (Rule.RANGE, "'b/1' reaches 130,000"),
        (Rule.LEGALITY, "no FP16 kernel"),
    ]
    nodes = {str(n): Decision("Add", Precision.FP32, *reason) for n, reason in enumerate(reasons)}
    groups = fp32_reasons(Plan(graph="", precision=Precision.FP16, nodes=nodes))
    assert [(group.ops.total(), group.reason) for group in groups] == [
        (1, "no FP16 kernel"),
        (2, "'a' reaches 7.1e4 (and the like)"),
        (2, "its neighbours are FP32"),
    ]


def test_a_share_is_never_rounded_to_all_or_none():
    assert [percent(x) for x in (0, 1e-6, 0.5, 0.99998, 1)] == ["0%", "0.00010%", "50.0%", "99.9980%", "100%"]
