import time
from functools import partial

import numpy as np
import pytest

import onnx_amp
from onnx_amp import BudgetError, OnnxAmpWarning
from onnx_amp.reports.headline import headline
from onnx_amp.tuning import trials
from tests.conversion import converted, kept, low
from tests.detectors import detector, scenes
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


def test_a_duration_that_changes_a_shape():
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


def test_a_faster_clock_gives_the_same_bytes(monkeypatch):
    def conversions():
        fp16 = onnx_amp.convert(amplified(), data=samples(6))
        int8 = onnx_amp.convert(layers(), data=samples(6), precision="int8")
        assert fp16.report.search.kept
        assert int8.report.quantising.search.kept
        return [each.model.SerializeToString() for each in (fp16, int8)]

    usual = conversions()
    for name in "monotonic", "perf_counter", "time":
        monkeypatch.setattr(time, name, partial(lambda clock: 200 * clock(), getattr(time, name)))
    assert conversions() == usual


def test_a_time_limit_that_is_reached_is_in_the_verdict_line():
    options = {"data": samples(6), "precision": "int8"}
    assert "--time-limit" not in headline(onnx_amp.convert(layers(), time_limit=1e6, **options).report).sentence
    with pytest.warns(OnnxAmpWarning, match="No matrix product or convolution is 8-bit"):
        report = onnx_amp.convert(layers(), time_limit=1e-9, **options).report
    assert headline(report).word == "Passed"
    assert headline(report).sentence.endswith("The search was cut short by --time-limit.")


def layers(count=12):
    """Each layer adds about as much error as the next, so that only the right number of them fits."""
    body = " ".join(f"m{i} = MatMul(t{i}, w{i}) t{i + 1} = Tanh(m{i})" for i in range(count))
    weights = {f"w{i}": 1.2 * weight(64, 64, seed=i) for i in range(count)}
    return with_names(parse(f"g (float[N,64] t0) => (float[N,64] t{count}) {{ {body} }}", **weights))


@pytest.mark.parametrize("share", [0.4, 0.7])
def test_a_few_runs_find_a_plan_that_nearly_fills_the_budget(share):
    model = layers(24)
    budget = share * onnx_amp.convert(model, data=samples(1)).report.validation.drift
    report = onnx_amp.convert(model, data=samples(1), max_drift=budget, target="onnxruntime").report
    assert report.search.trials <= 6
    assert 0.75 * budget < report.validation.drift <= budget
    assert report.summary.mac_share > share**2 * 0.7


def with_trunk(body, outputs="float[N,64] y", **weights):
    trunk = " ".join(f"m{i} = MatMul(t{i}, big) t{i + 1} = Tanh(m{i})" for i in range(8))
    text = f"g (float[N,64] t0) => ({outputs}) {{ {trunk} {body} }}"
    return with_names(parse(text, big=weight(64, 64), **weights))


def test_a_value_that_vanishes_on_its_way_to_a_division_is_found_by_one_trace():
    model = with_trunk(
        "h = MatMul(t0, w) moved = Transpose(h) back = Transpose(moved) ratio = Div(back, h) y = Mul(t8, ratio)",
        w=weight(64, 64) * np.float32([1e-10] + [1] * 63),
    )
    result = converted(model, data=samples(1), lower_nodes=sorted(TRUNK), level="O2")
    assert result.report.search.trials <= 3
    assert kept(result) >= {"h", "moved", "back", "ratio"}
    assert low(result) >= TRUNK


def test_a_step_that_rounding_crosses_is_traced_to_what_feeds_it():
    model = with_trunk(
        "h = MatMul(t0, w) up = Add(h, c) score = Add(up, d) level = Sign(score) y = Add(t8, level)",
        w=weight(64, 64),
        c=500.0,
        d=-500.0,
    )
    result = converted(model, data=samples(2), level="O2")
    assert result.report.search.trials <= 3
    assert "up" in result.report.search.kept
    assert low(result) >= TRUNK


LOOP = """looped = Loop(steps, , a) <body = b (int64 i, bool go, float[N,64] s) => (bool on, float[N,64] next) {
    on = Identity(go) turned = MatMul(s, turn) fast = Mul(turned, gain) next = Sin(fast) }>"""


def test_what_lies_in_or_before_a_loop_is_measured_and_not_taken_to_be_harmless():
    body = f"a = MatMul(t0, w) {LOOP} y = Add(t8, looped)"
    model = with_trunk(body, w=weight(64, 64), turn=weight(64, 64, seed=2), gain=5.0, steps=np.array(4))
    result = converted(model, samples(2)[-1], data=samples(1))
    assert {"a", "turned"} <= set(result.report.search.kept)
    assert low(result) >= TRUNK
    assert result.report.search.trials <= 12


def test_a_cause_that_only_a_held_out_sample_shows_is_kept():
    body = "early = MatMul(t0, w) gate = Relu(early) phase = Mul(gate, fast) wave = Sin(phase) y = Add(t8, wave)"
    model = with_trunk(body, w=np.eye(64) * 1.001, fast=100.0)
    data = [{"t0": each["t0"] if index == 3 else -np.abs(each["t0"])} for index, each in enumerate(samples(6))]
    result = converted(model, data[3], data=data)
    assert "early" in result.report.search.kept
    assert low(result) >= TRUNK


def test_in_8_bits_a_layer_before_a_step_is_measured():
    body = "own = Neg(t0) score = MatMul(own, w) side = Sign(score) small = Mul(side, k) y = Add(t8, small)"
    coarse = np.vstack([np.full((1, 64), 10), weight(63, 64)])  # The large row sets the scales, and reads only zeros.
    data = [{"t0": each["t0"] * np.float32([0] + [1] * 63)} for each in samples(6)]
    report = onnx_amp.convert(with_trunk(body, w=coarse, k=0.3), data=data, precision="int8", max_drift=0.06).report
    assert report.quantising.search.kept == ["score"]


def test_a_model_that_passes_in_16_bits_passes_when_no_layer_can_have_8():
    body = "score = MatMul(t0, w) side = Sign(score) small = Mul(side, k) z = Add(t8, small) y = MatMul(z, big)"
    model = with_trunk(body, w=weight(64, 64, seed=3), k=0.3)
    assert onnx_amp.convert(model, data=samples(6), max_drift=0.04).report.search is None
    assert onnx_amp.convert(model, data=samples(6), precision="int8", max_drift=0.04).report.passed


def test_a_miss_that_is_not_about_drift_does_not_end_in_all_fp32():
    report = onnx_amp.convert(detector("padded nms"), data=scenes(8), max_drift=2e-4).report
    assert report.search.kept
    assert report.summary.mac_share > 0


def test_the_searches_of_one_conversion_share_one_time_limit(monkeypatch):
    """Here each trial takes a second, and the search for FP32 nodes uses the only one."""
    now, quick_trial = [0.0], trials.Trials.quick_trial

    def slowly(*arguments):
        now[0] += 1
        return quick_trial(*arguments)

    monkeypatch.setattr(trials.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(trials.Trials, "quick_trial", slowly)
    with pytest.warns(OnnxAmpWarning, match="No matrix product or convolution is 8-bit"):
        report = onnx_amp.convert(amplified(), data=samples(6), precision="int8", max_drift=5e-3, time_limit=1).report
    assert report.search.trials == 1
    assert report.quantising.search.timed_out


def test_samples_get_their_own_random_numbers_even_if_the_first_does_not_show_them():
    body = "noise = RandomNormalLike(t8) on = Relu(t0) heard = Mul(noise, on) y = Add(t8, heard)"
    data = [{"t0": -np.abs(normal(16, 64))}, *samples(5)]
    model = with_trunk(body)
    loose = onnx_amp.convert(model, data=data).report.validation.drift
    assert onnx_amp.convert(model, data=data, max_drift=loose / 2).report.search.held_out_samples == 3
