import math

import numpy as np
import pytest

import onnx_amp
from onnx_amp import BudgetError, OnnxAmpWarning
from onnx_amp.metrics import Validation
from onnx_amp.tuning import suspects
from onnx_amp.tuning.search import Search
from tests.conversion import converted, low
from tests.graphs import normal, parse, weight, with_names


def amplified():
    """A small early branch whose error is magnified late, beside a large trunk that is harmless."""
    trunk = " ".join(f"m{i} = MatMul(t{i}, big) t{i + 1} = Tanh(m{i})" for i in range(8))
    return with_names(
        parse(
            f"""g (float[N,64] t0) => (float[N,64] y) {{
                early = MatMul(t0, narrow) a = Tanh(early) pitch = MatMul(a, small) {trunk}
                phase = Mul(pitch, fast) wave = Sin(phase) voice = MatMul(wave, wide) y = Add(t8, voice) }}""",
            big=weight(64, 64),
            narrow=weight(64, 8),
            small=weight(8, 8),
            wide=weight(8, 64),
            fast=300.0,
        )
    )


def samples(count):
    return [{"t0": normal(16, 64, seed=seed)} for seed in range(count)]


TRUNK = {f"m{i}" for i in range(8)}


@pytest.mark.parametrize(("count", "held_out"), [(1, 0), (6, 3)])
def test_it_keeps_the_early_cause_and_nothing_costly(count, held_out):
    result = converted(amplified(), samples(9)[-1], data=samples(count))
    search = result.report.search
    assert {"early", "pitch"} <= set(search.kept)
    assert low(result) >= TRUNK | {"voice"}
    assert (search.held_out_samples, result.report.validation.samples) == (held_out, held_out or count)
    assert not search.timed_out


@pytest.mark.slow
def test_a_tighter_budget_costs_only_part_of_the_share():
    model = amplified()
    loose = onnx_amp.convert(model, data=samples(1)).report.validation.drift
    tight = onnx_amp.convert(model, data=samples(1), max_drift=loose * 0.9).report
    assert tight.validation.drift <= loose * 0.9
    assert tight.summary.mac_share > 0.7


def test_a_duration_that_changes_a_shape(monkeypatch):
    monkeypatch.delattr(suspects, "trace")  # it needs none
    model = with_names(
        parse(
            """g (float[1,8] x) => (float[T,8] y) { length = MatMul(x, w) up = Ceil(length) n = Cast<to=7>(up)
                flat = Reshape(n, one) repeats = Concat<axis=0>(flat, one) frames = Tile(x, repeats)
                y = MatMul(frames, v) }""",
            w=np.eye(8, 1) * 10.001,
            v=weight(8, 8),
            one=[1],
        )
    )
    feeds = {"x": np.ones((1, 8), np.float32)}
    assert converted(model, feeds, data=feeds).report.search.kept == ["length"]


@pytest.mark.parametrize("options", [{"lower_nodes": ["pitch"]}, {"time_limit": 0}])
def test_a_budget_that_cannot_be_met_writes_nothing(tmp_path, options):
    with pytest.raises(BudgetError) as raised:
        onnx_amp.convert(amplified(), tmp_path / "out.onnx", data=samples(1), **options)
    report = raised.value.result.report
    assert report.validation.drift > 1e-2
    assert report.search.timed_out is ("time_limit" in options)
    assert not list(tmp_path.iterdir())


def test_a_result_with_nothing_low_says_so_and_fails_min_share():
    with (
        pytest.warns(OnnxAmpWarning, match="no faster than FP32"),
        pytest.raises(BudgetError, match="16-bit share"),
    ):
        onnx_amp.convert(amplified(), data=samples(1), max_drift=1e-9, min_share=0.5)


def test_a_model_that_differs_from_run_to_run():
    model = parse(
        "g (float[N,64] t0) => (float[N,64] y) { h = MatMul(t0, w) noise = RandomNormalLike(h) y = Add(h, noise) }",
        w=weight(64, 64),
    )
    validation = onnx_amp.convert(model, data=samples(3)).report.validation
    assert validation.drift < 1e-3
    assert any("differ from run to run" in note for note in validation.notes)


def made_up(errors, runs):
    """A judge by which each node that is not kept adds its error in squares."""

    def judge(kept):
        runs.append(kept)
        drift = math.hypot(*(error for name, error in errors.items() if name not in kept))
        return Validation(runtime="made up", data="", samples=1, excess=drift, smooth_drift=drift)

    return judge


def searched(errors, probed, **how):
    costs, runs, probes = dict.fromkeys(errors, 1.0), [], []
    search = Search(costs, len, made_up(errors, runs), probe=made_up(probed, probes), deadline=math.inf, **how)
    return search.run([]), len(runs), len(probes)


SMALL_ERRORS = {f"n{index}": 0.01 for index in range(256)}


def test_groups_are_measured_on_the_probe_at_about_one_trial_a_split():
    errors = SMALL_ERRORS | {"n5": 3.0}
    kept, _, probes = searched(errors, {name: 2 * error for name, error in errors.items()})
    assert kept == {"n5"}
    assert 8 <= probes <= 13


@pytest.mark.parametrize("hidden", [3.0, math.inf])
def test_a_fault_that_the_probe_does_not_show_is_still_kept(hidden):
    probed = SMALL_ERRORS | {"n5": 3.0}
    kept, _, _ = searched(probed | {"n200": hidden}, probed)
    assert kept == {"n5", "n200"}


def test_a_late_search_leaves_small_gains():
    errors = {f"n{index}": 0.001 for index in range(4096)} | {"n5": 3.0}
    (kept, *late), (_, *early) = searched(errors, errors, late=0), searched(errors, errors)
    assert "n5" in kept
    assert 1 < len(kept) <= 0.0025 * len(errors)
    assert sum(late) < sum(early)


def test_a_result_that_is_known_is_not_run():
    errors, runs = SMALL_ERRORS | {"n5": 3.0}, []
    search = Search(dict.fromkeys(errors, 1.0), len, made_up(errors, runs), deadline=math.inf)
    known = frozenset(), frozenset(errors)
    for kept in known:
        search.assume(kept, made_up(errors, [])(kept))
    assert search.run([]) == {"n5"}
    assert set(runs).isdisjoint(known)


def test_groups_that_a_ranking_puts_too_high_are_released_however_late_it_is():
    errors = {f"n{index}": 0.01 for index in range(16)} | {f"n{index}": 3.0 for index in (1, 3, 5, 7, 15)}
    search = Search(dict.fromkeys(errors, 1.0), len, made_up(errors, []), late=0, deadline=math.inf)
    assert search.run_in_order(lambda: [frozenset([name]) for name in errors]) == {"n1", "n3", "n5", "n7", "n15"}
