import os
from contextlib import closing

import onnx
import pytest

from benchmarks import builds
from benchmarks.build_graphs import random_case
from tests.graphs import all_nodes


def test_the_graphs_are_valid_repeatable_and_varied():
    models = [random_case(seed).model for seed in range(60)]
    for model in models:
        onnx.checker.check_model(model, full_check=True)
    assert random_case(7).model == models[7]
    ops = {node.op_type for model in models for node in all_nodes(model.graph)}
    assert ops >= {"Attention", "Conv", "GRU", "If", "Loop", "LSTM", "RNN", "Scan"}


def test_a_crash_is_a_failure_and_the_next_job_runs():
    with closing(builds.Worker()) as worker:
        assert "crashed" in worker.run(os._exit, 1).failure
        assert worker.run(builds.Outcome, None).failure is None


@pytest.mark.parametrize(("failing", "status"), [((0, None), 0), ((1, "bf16"), 1)])
def test_only_a_conversion_that_fails_counts(monkeypatch, capsys, tmp_path, failing, status):
    def run(worker, job, *case):
        return builds.Outcome("refused") if case == failing else builds.Outcome(None, "a builder")

    monkeypatch.setattr(builds.Worker, "run", run)
    assert builds.main(["--first", "0", "--graphs", "2", "--save", str(tmp_path)]) == status
    assert ("Seed 1, bf16: refused" in capsys.readouterr().out) == (tmp_path / "1.onnx").exists() == bool(status)


@pytest.mark.slow
def test_a_conversion_is_built_for_real():
    outcome = builds.attempt(51, "default")
    assert (outcome.failure, outcome.share > 0, "TensorRT" in outcome.runtime) == (None, True, True)
