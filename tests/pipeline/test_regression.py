import math

import pytest

from onnx_amp.analysis.proof import Doubt, Proof
from onnx_amp.errors import InputError
from onnx_amp.pipeline.definition import Margins
from onnx_amp.pipeline.regression import load_earlier, regressions
from onnx_amp.reports.report import Report
from tests.reports.examples import GPU, engine, summary, timings, validation


def statuses(now, earlier, **margins):
    reports = (Report(command="run", model="m", **parts) for parts in (now, earlier))
    return [check.status for check in regressions(*reports, Margins(**margins))]


@pytest.mark.parametrize(
    ("part", "make", "was", "within", "beyond", "margin"),
    [
        ("validation", validation, 4e-3, 4.96e-3, 5.04e-3, "drift"),
        ("summary", summary, 990, 981, 979, "share"),
        ("engine", engine, 20, 21, 22, "kernels"),
        ("timings", timings, 1.0, 1.09, 1.11, "latency"),
    ],
)
def test_each_figure_has_its_margin(part, make, was, within, beyond, margin):
    earlier = {part: make(was)}
    assert statuses({part: make(within)}, earlier) == ["passed"]
    assert statuses({part: make(beyond)}, earlier) == ["failed"]
    assert statuses({part: make(beyond)}, earlier, **{margin: 0.5}) == ["passed"]
    assert statuses(earlier, {part: make(beyond)}) == ["passed"]
    assert statuses({}, earlier) == statuses(earlier, {}) == ["not run"]


@pytest.mark.parametrize(
    ("now", "earlier"),
    [
        ({"validation": validation()}, {"validation": validation(runtime=GPU)}),
        ({"validation": validation()}, {"validation": validation(name="other")}),
        ({"validation": validation()}, {"validation": validation(math.inf)}),
        ({"engine": engine()}, {"engine": engine(flavor="tensorrt")}),
        ({"timings": timings()}, {"timings": timings(runtime="TensorRT 11.4 on Other GPU")}),
        ({"timings": timings()}, {"timings": timings(batch=32)}),
    ],
)
def test_unlike_figures_are_not_compared(now, earlier):
    assert statuses(now, earlier) == ["not run"]


def test_an_emulated_run_is_held_to_a_gpu_runs_prediction():
    earlier = {"validation": validation(9e-3, GPU), "prediction": validation(1e-3)}
    assert statuses({"validation": validation(3e-3)}, earlier) == ["failed"]


def test_a_new_tensorrt_on_the_same_gpu_is_compared():
    newer = "TensorRT 12.0 on Test GPU"
    now = {"validation": validation(5e-3, newer), "timings": timings(1.5, newer)}
    assert statuses(now, {"validation": validation(1e-3, GPU), "timings": timings()}) == ["failed", "failed"]


def test_a_noisier_output_does_not_hide_one_that_got_worse():
    def two_outputs(drift):
        both = validation(9e-3, name="noisy")
        both.outputs += validation(drift, name="quiet").outputs
        return {"validation": both}

    assert statuses(two_outputs(3e-3), two_outputs(1e-4)) == ["failed"]


@pytest.mark.parametrize(
    ("budget", "drift", "margins", "status"),
    [
        (1e-2, 2.4e-3, {}, "passed"),
        (1e-2, 2.6e-3, {}, "failed"),
        (1e-3, 2.9e-4, {}, "failed"),
        (1e-2, 2.9e-4, {"drift_floor": 0}, "failed"),
        (None, 2.9e-4, {}, "passed"),
        (math.inf, 2.6e-3, {}, "failed"),
    ],
)
def test_a_drift_far_below_its_budget_is_no_regression(budget, drift, margins, status):
    now = validation(drift)
    now.outputs[0].drift_limit = budget
    assert statuses({"validation": now}, {"validation": validation(2.1e-4)}, **margins) == [status]


def test_a_report_with_no_figures_is_refused(tmp_path):
    (path := tmp_path / "report.json").write_text(Report(command="run", model="m").model_dump_json())
    with pytest.raises(InputError, match="no figures"):
        load_earlier(path)


def test_a_proof_that_is_lost_is_a_regression():
    proved = {"proof": Proof(tensors=2, proved=2)}
    doubtful = {"proof": Proof(tensors=2, proved=1, first=Doubt(tensor="h", why="it has no bound"))}
    assert (statuses(proved, proved), statuses(doubtful, proved)) == (["passed"], ["failed"])
    assert statuses(doubtful, doubtful) == statuses(doubtful, {}) == []
