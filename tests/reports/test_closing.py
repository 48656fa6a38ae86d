"""The closing table says whether to ship, the gain, the cost and the next step, and claims no more than was shown."""

import math
import re
import shlex

import numpy as np
import pytest

import onnx_amp
from onnx_amp.checks import Check, Status
from onnx_amp.metrics.catalog import METRICS, TASK_METRICS
from onnx_amp.metrics.decisions import Flips
from onnx_amp.metrics.kinds import picture_axes
from onnx_amp.metrics.result import Figure, OutputResult, TaskResult, Validation
from onnx_amp.reports.headline import headline
from onnx_amp.reports.html import to_html
from onnx_amp.reports.markdown import to_markdown
from onnx_amp.reports.report import FileEntry, Report, StageRun
from onnx_amp.reports.terms import MEANINGS, glossary
from onnx_amp.samples.sample import Sample
from tests.command_line import in_process
from tests.graphs import normal, parse
from tests.projects import write_project
from tests.reports.examples import GPU, full_report, shown, timings, validation


def titles(text):
    return re.findall(r"^(\w+)", text, re.MULTILINE)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("closing"))
    done = in_process(
        "convert", "net.onnx", "-o", "my net.onnx", "--data", "inputs.npz", "--json", "r.json", cwd=folder
    )
    return folder, done.stdout, Report.load(folder / "r.json")


def test_a_pass_answers_in_order_on_one_screen(converted):
    _, text, report = converted
    assert titles(text) == ["PASSED", "Checks", "Gained", "Cost", "Files", "Next", "Terms"]
    assert shown(report, force_terminal=True, width=100).count("\n") <= 24
    verdict = text.splitlines()[0]
    assert "as far as the CPU can show. Result: no prediction changed out of 16; drift " in verdict
    assert "on 16 samples and 2 stress inputs (emulated 16-bit storage on the CPU)" in verdict
    assert "not run  overflow  tested on the samples only" in text
    assert "48% smaller" in text and "Speed was not measured" in text


def test_the_next_step_can_be_pasted(converted):
    [line] = re.findall(r"^ +(onnx_amp .*)", converted[1], re.MULTILINE)
    assert shlex.split(line) == ["onnx_amp", "build", "my net.onnx", "--data", "SAMPLES"]


def test_verbose_lists_as_many_passes_as_were_counted(converted):
    folder, text, _ = converted
    full = in_process("convert", "net.onnx", "--data", "inputs.npz", "--verbose", cwd=folder).stdout
    assert f"{len(re.findall(r' passed  ', full))} other checks passed" in text
    assert "Kept FP32" in full and "Kept FP32" not in text


def test_the_pages_give_the_same_answers(converted):
    for page in to_markdown(converted[2]), to_html(converted[2]):
        assert all(each in page for each in ("48% smaller", "differs from FP32", "onnx_amp build", "worst-part"))


def test_the_task_figure_is_in_the_verdict_line_and_nowhere_else():
    report = full_report()
    figure = Figure(value=0, text="83.2% in FP32, 83.1% now", reference=0.832, candidate=0.831)
    report.validation.outputs[0].metrics["few-shot(ways=2)"] = figure
    check = Check.judged("few-shot(ways=2) of net", True, f"{figure.text}, may drop by 1 point", 0, 0.01)
    report.checks, report.validation.checks = [*report.checks, check], [*report.validation.checks, check]
    assert f"few-shot(ways=2) {figure.text}" in shown(report).splitlines()[0]
    assert shown(report).count(figure.text) == 1
    figure.doubt = "the classes may be in another order"
    assert figure.text not in headline(report).sentence


UNLIMITED = [Check.judged("drift of logits", True, "0.5, no limit", 0.5, math.inf)]
CUT_SHORT = [*validation().checks, Check.not_run("drift from Plugin on", "it has no CPU kernel")]


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({"runtime": GPU, "emulated": False}, "Accurate enough to ship. "),
        ({"emulated": True}, "Accurate enough to ship, as far as the CPU can show. "),
        ({"weak_evidence": True}, "Within budget, but on synthetic inputs"),
        ({"warnings": ["The evidence is thin."]}, "Within budget, with 1 warning to read"),
        ({"checks": CUT_SHORT}, "Within budget, but only partly checked"),
        ({"checks": UNLIMITED}, "Nothing broke, but no limit was set"),
    ],
)
def test_a_pass_claims_no_more_than_was_shown(changes, start):
    measured = validation().model_copy(update=changes)
    report = Report(command="validate", model="m", checks=measured.checks, validation=measured)
    assert headline(report).sentence.startswith(start)


def test_nothing_that_casts_doubt_is_hidden():
    report = full_report()
    report.validation.notes = ["The samples' labels were not used."]
    text = shown(report)
    assert all(each in text for each in ("labels were not used", "stale shape", "bench  it needs a GPU", "4 samples"))


def test_a_measured_speed_up_is_a_gain_and_a_package_is_served():
    report = full_report()
    report.validation = validation(runtime=GPU)
    report.timings, report.files["package"] = timings(), FileEntry(path="out/triton")
    text = shown(report)
    assert f"2.00x the speed: 1.000 ms a run, from 2.000 for model.onnx ({GPU})" in text
    assert "tritonserver --model-repository=out/triton" in text


@pytest.mark.parametrize(
    ("name", "step"),
    [(None, "raise --max-drift, which the other limits follow"), ("16-bit share", "Too little of the model")],
)
def test_the_next_step_suits_the_failure_whatever_the_outputs_are_called(name, step):
    report = full_report("regression", drift=1e-3 if name else 0.5)
    report.checks += [Check(name=name, status=Status.FAILED, detail="low")] if name else []
    assert step in shown(report) and "--compare" not in shown(report)


def test_a_broken_output_has_a_cost_too():
    assert "An output is broken" in shown(full_report(drift=math.inf))


def test_every_metric_is_explained_where_it_is_used_and_only_there():
    assert {*(metric.name for metric in METRICS), *TASK_METRICS} - MEANINGS.keys() == {"accuracy"}
    [table] = glossary("2 stress inputs; worst-part of 'map', from out/kl.npz. Give --max-drift.", [])
    assert [term for term, _ in table.rows] == ["stress input", "worst-part"]


@pytest.mark.parametrize(
    ("output", "feed", "last"),
    [
        ((2, 3, 64, 64), normal(2, 16), "pixel column"),
        ((2, 21, 8, 9), normal(2, 3, 8, 9), "pixel column"),
        ((2, 64, 64, 3), normal(2, 32, 32, 3), "channel"),
        ((2, 12, 17, 17), normal(2, 3, 8, 9), None),
        ((2, 4, 16, 16), np.ones((2, 16), np.int64), None),
    ],
)
def test_only_a_picture_has_pixels(output, feed, last):
    assert (picture_axes(output, Sample("s", {"x": feed})) or [None])[-1] == last


def test_a_bad_column_of_a_picture_is_called_one():
    text = "g (float[N,3,16,480] x) => (float[N,3,16,480] y) { y = Mul(x, w) }"
    ones, data = np.ones(480, np.float32), {"x": normal(8, 3, 16, 480)}
    report = onnx_amp.validate(parse(text, w=ones), parse(text, w=ones * (np.arange(480) != 473)), data)
    assert "pixel column 473 of y is all zeros" in shown(report)


@pytest.mark.parametrize(
    ("clear", "tied", "text"),
    [
        (0, 0, "no prediction changed out of 256"),
        (0, 22, "22 of 256 predictions changed, only at near ties"),
        (3, 0, "3 of 256 predictions changed"),
        (3, 22, "3 of 256 predictions changed, and so did 22 near ties"),
    ],
)
def test_predictions_that_changed_at_near_ties_are_not_called_unchanged(clear, tied, text):
    flips = Flips()
    flips.count("a sample", 256, clear, tied)
    assert flips.figure().text == text


def test_a_pass_by_a_task_shows_the_limit_that_came_nearest_and_counts_every_warning():
    checks = [
        Check.judged("worst-kl", True, "0.01, limit 0.5", 0.01, 0.5),
        Check.judged("mean-kl", True, "0.02, limit 0.025", 0.02, 0.025),
    ]
    task = TaskResult(name="text-generation", outputs=["logits"], assumed="tokens", replaces_limits=True)
    found = Validation(
        runtime="the CPU", data="built-in sentences", samples=8, task=task, checks=checks, warnings=["a"]
    )
    found.nearest_check = "mean-kl"
    text = shown(Report(command="validate", model="m", checks=checks, validation=found, warnings=["a", "b", "c"]))
    assert "Nearest to its limit is mean-kl: 0.02, limit 0.025." in text
    assert "with 3 warnings" in text and "on 8 built-in samples" in text


def test_a_drift_that_lies_in_the_padding_is_shown_as_such():
    figures = {"drift": Figure.of(0.15), "unpadded-drift": Figure.of(0.026)}
    output = OutputResult(name="y", kind="tensor", drift=0.15, metrics=figures)
    found = Validation(runtime="the CPU", data="texts", samples=8, outputs=[output])
    assert "by 15.0% of its size, or 2.6% without the padding." in shown(
        Report(command="validate", model="m", validation=found)
    )


def test_the_verdict_gives_the_drift_on_all_the_samples_where_the_held_out_ones_drift_less():
    found = validation(1e-3)
    found.drift_on_all = 9.57e-3
    text = shown(Report(command="convert", model="m", checks=found.checks, validation=found))
    assert "drift 1.00e-03 (9.57e-03 on all the samples)" in text and "it differs by 0.96%." in text


def test_the_closing_table_names_the_stages_that_came_from_the_cache():
    stages = [StageRun(name="export", outcome="done"), StageRun(name="convert", outcome="cached")]
    assert "--refresh runs them again: convert." in shown(Report(command="run", model="m", stages=stages))
