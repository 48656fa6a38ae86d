"""Random graphs under random plans."""

import random
from dataclasses import replace

import numpy as np
import pytest

import onnx_amp
from onnx_amp import Plan
from onnx_amp.options.choices import Precision
from tests.conversion import casts, converted, drift, run
from tests.graphs import normal, parse, weight

STEPS = [
    *("MatMul({a}, w)", "Gemm({a}, v, c)", "MatMul({a}, {b})", "Add({a}, {b})", "Mul({a}, c)", "Sub(c, {a})"),
    *("Tanh({a})", "Relu({a})", "Softmax({a})", "Transpose({a})", "Max({a}, {b}, w)", "Clip({a}, , top)"),
    *("LayerNormalization({a}, c)", "Cast<to=1>({a})", "CastLike({a}, {b})", "Identity({a})", "Sin({a})"),
    "Where(mask, {a}, {b})",
    "Constant<value_floats=[1.0, 2.0, 3.0, 4.0]>() {n}_ = Add({n}, {a})",
    "If(flag) <then_branch = t () => (float[4,4] {n}t) {{ {n}t = MatMul({a}, w) }},"
    " else_branch = e () => (float[4,4] {n}e) {{ {n}e = Add({a}, {b}) }}>",
    "Loop(two, , {a}) <body = l (int64 {n}i, bool {n}g, float[4,4] {n}s) => (bool {n}h, float[4,4] {n}r)"
    " {{ {n}h = Identity({n}g) {n}p = MatMul({n}s, v) {n}q = Add({n}p, {b}) {n}r = Tanh({n}q) }}>",
]


def random_case(seed):
    rng = random.Random(seed)
    values, lines = ["x"], []
    for index in range(rng.randint(3, 14)):
        step, name = rng.choice(STEPS), f"n{index}"
        lines.append(f"{name} = " + step.format(a=rng.choice(values[-3:]), b=rng.choice(values), n=name))
        values.append(f"{name}_" if step.startswith("Constant") else name)
    outputs = ", ".join(f"float[4,4] {name}" for name in dict.fromkeys([values[-1], rng.choice(values)]))
    # Weights that both 16-bit types hold exactly, so that widening must give back the very same answers.
    exact = {
        name: np.round(array * 32) / 32
        for name, array in {"w": weight(4, 4), "v": weight(4, 4, 2), "c": normal(4)}.items()
    }
    text = f"g (float[4,4] x, bool flag) => ({outputs}) {{ {' '.join(lines)} }}"
    model = parse(text, opset=22, top=0.75, two=2, mask=np.eye(4, dtype=bool), **exact)
    return rng, model, {"x": normal(4, 4, seed=seed), "flag": np.array(rng.random() < 0.5)}


def scrambled(plan, rng):
    def changed(decision):
        if decision.precision is None or decision.rule == "legality":
            return decision
        shifts = (rng.randint(-2, 2), rng.randint(-2, 2)) if decision.op in ("Gemm", "MatMul") else None
        return replace(
            decision,
            precision=rng.choice([Precision.FP32, plan.precision]),
            shifts=rng.choice([None, shifts]),
        )

    return Plan(**{**dict(plan), "nodes": {name: changed(decision) for name, decision in plan.nodes.items()}})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(120))
def test_any_plan_gives_a_valid_model_that_widens_back(seed):
    rng, model, feeds = random_case(seed)
    precision = rng.choice(["fp16", "bf16"])
    first = converted(model, precision=precision, level=rng.choice(["OD", "O1", "O2"]))
    second = converted(model, precision=precision, plan=scrambled(first.plan, rng))
    expected = run(model, feeds)
    for result in first, second:
        added = [
            (node.input[0], node.attribute[0].i) for node in casts(result.model) if node.name not in result.plan.nodes
        ]
        assert len(added) == len(set(added))
        widened = converted(result.model, precision="fp32", named=False)
        assert widened.report.summary.precision == "fp32"
        actual = run(widened.model, feeds)
        assert all(drift(actual[name], expected[name]) < 1e-6 for name in expected)


@pytest.mark.parametrize("seed", range(30))
def test_calibration_sees_every_tensor_that_is_computed(seed):
    _, model, feeds = random_case(seed)
    result = converted(model, data=feeds, max_drift=1.0)
    peaks = {peak.tensor: peak.peak for peak in result.report.peaks}
    for name, array in run(model, feeds).items():
        assert peaks[name] == pytest.approx(np.abs(array).max())


def test_the_same_input_gives_the_same_bytes():
    for seed in range(20):
        model = random_case(seed)[1]
        assert len({onnx_amp.convert(model).model.SerializeToString() for _ in range(2)}) == 1
