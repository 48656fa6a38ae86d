"""No tensor leaves its bound, however hard an input is pushed towards it. A false proof is the worst of faults."""

import random
from contextlib import suppress

import numpy as np
import pytest

import onnx_amp
from tests.analysis.random_graphs import WIDTH, random_graph
from tests.analysis.random_sizes import FED, respelt, sized_graph
from tests.analysis.watching import Watched
from tests.graphs import normal, parse, with_names

SIZES = [(2, 3, WIDTH), (1, 1, WIDTH), (3, 2, 24), (1, 240, WIDTH), (120, 2, WIDTH)]
"""Those that a graph is built with, and some far from them. ONNX Runtime crashes on some empty tensors."""


def inputs(rng, limit):
    """Corners of the range, single spikes, equal elements, a long input, and the faintest to the largest values."""
    shape = rng.integers(1, 3), rng.integers(1, 6), WIDTH
    signs = rng.choice([-1.0, 1.0], shape)
    yield from (limit * signs, np.full(shape, limit), np.zeros(shape), limit * signs * (rng.random(shape) < 0.1))
    yield from (limit * signs * 10 ** rng.uniform(-decades, 0, shape) for decades in (1, 8))
    yield np.full((1, 300, WIDTH), limit)
    yield limit * signs * 10 ** rng.uniform(-12, -4)


def pushed(watched, name, feeds, limit, rng, steps):
    """Climbs towards the edge of one tensor's bound. Gives each run's results, and ends with the furthest."""
    best = watched.run(feeds)
    for _ in range(steps):
        x = feeds["x"]
        step = rng.standard_normal(x.shape) * np.abs(x).max() * 10 ** rng.uniform(-2, 0.5) * (rng.random(x.shape) < 0.4)
        tried = feeds | {"x": np.float32(x + step).clip(-limit, limit)}
        yield (results := watched.run(tried))
        if watched.reach(name, results[name]) >= watched.reach(name, best[name]):
            feeds, best = tried, results
    yield best


def check(seed, steps=12):
    choose, rng, model = random.Random(seed), np.random.default_rng(seed), respelt(random_graph(seed), seed)
    limit, is_told = choose.choice([1.0, 4.0, 256.0, 2.0**20]), choose.random() < 0.8
    ranges = [f"x={-limit}:{limit}"] if is_told else []
    options = {"precision": choose.choice(["fp16", "fp16", "fp16", "bf16"]), "level": choose.choice(["O1", "O1", "O2"])}
    options |= choose.choice([{}, {}, {"io": "low" if limit < 1e3 else "keep"}, {"lower_ops": "*"}])
    result = onnx_amp.convert(model, input_range=ranges, **options)
    is_proved = result.report.proof.first is None
    source = model if options["precision"] == "fp16" else None  # BF16 may move it to another opset
    for subject, plan in [(result.model, None), *([(source, result.plan), (source, None)] if source else [])]:
        with Watched(subject, plan, ranges) as watched:
            for x in inputs(rng, limit):
                feeds = {"x": np.float32(x), "flag": np.array(rng.random() < 0.5)}
                results = watched.run(feeds)
                assert watched.wrong_shapes(results) == []
                assert watched.escapes(results) == []
            feeds["x"] = np.float32(limit * rng.uniform(-1, 1, x.shape))
            target = choose.choice([name for name in watched.values if name in results][-8:])
            for results in pushed(watched, target, feeds, limit, rng, steps):
                assert watched.escapes(results) == []
        if source and plan and is_proved:
            assert_no_new_infinity(model, result.plan, rng, limit)
    return is_proved


def assert_no_new_infinity(model, plan, rng, limit):
    with Watched(model) as exact, Watched(model, plan) as mixed:
        for x in inputs(rng, limit):
            feeds = {"x": np.float32(x), "flag": np.array(rng.random() < 0.5)}
            expected, actual = exact.run(feeds), mixed.run(feeds)
            has_mask = any(mixed.prover.bounds.of(value).finite for value in mixed.values.values())
            if not has_mask and all(np.isfinite(array).all() for array in expected.values()):
                assert [name for name, array in actual.items() if not np.isfinite(array).all()] == []


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_graphs(first):
    proved = [check(seed) for seed in range(first, first + 30)]
    assert 5 < sum(proved) < 28


def sized_feeds(graph, rng):
    """Either input may be broadcast against the other, though they name their axes alike."""
    names = {value.name for value in graph.plain.graph.input}
    for sizes in SIZES:
        shape = [size if axis in graph.dynamic_axes else (2, 3, WIDTH)[axis] for axis, size in enumerate(sizes)]
        ones = [1 if axis in graph.dynamic_axes and rng.random() < 0.7 else size for axis, size in enumerate(shape)]
        for first, second in (shape, shape), (shape, ones), (ones, shape):
            x = np.full(first, 2) if rng.random() < 0.5 else rng.choice([1, 2], first)
            feeds = {"x": np.float32(x), "z": np.full(second, 2, np.float32), "flag": np.array(rng.random() < 0.5)}
            yield feeds | {name: value for name, value in FED.items() if name in names and rng.random() < 0.5}


def check_sizes(seed):
    """Returns how many runs were checked. Steps are drawn blindly, so a graph runs only at some sizes, or at none."""
    graph, rng, runs = sized_graph(seed), np.random.default_rng(seed), 0
    watched = Watched(graph.declared, ranges=["x=1:2", "z=1:2"], runnable=graph.plain)
    with suppress(onnx_amp.InputError), watched:
        for feeds in sized_feeds(graph, rng):
            with suppress(onnx_amp.InputError):
                results = watched.run(feeds)
                assert watched.wrong_shapes(results) == []
                assert watched.escapes(results) == []
                runs += 1
    return runs


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 200, 100))
def test_no_size_is_taken_on_trust(first):
    runs = [check_sizes(seed) for seed in range(first, first + 100)]
    assert sum(count > 5 for count in runs) > 60


def test_a_top_k_across_rows_gathers_the_peaks_of_them_all():
    text = f"""g (float[{WIDTH},{WIDTH}] x) => (float[1,1] y) {{ n = LayerNormalization(x, gain)
        top, places = TopK<axis=0>(n, one) y = MatMul(top, w) }}"""
    model = with_names(parse(text, gain=np.ones(WIDTH), one=[1], w=np.ones((WIDTH, 1))))
    with Watched(model) as watched:
        assert watched.escapes(watched.run({"x": np.eye(WIDTH, dtype=np.float32)})) == []


def norm_then_heads(transposed):
    product = "Gemm<transB=1>(n, w)" if transposed else "Gemm(n, w)"
    text = f"""g (float[1,32] x) => (float[4,1,1] scores) {{ n = LayerNormalization(x, gain, bias) h = {product}
        q = Reshape(h, heads) k = Transpose<perm=[0,2,1]>(q) scores = MatMul(q, k) }}"""
    w = normal(32, 32) * np.exp(normal(32, seed=1))
    gain = np.exp(normal(32, seed=2))
    weights = {"w": w.T.copy() if transposed else w, "gain": gain, "bias": normal(32, seed=3) / 20, "heads": [4, 1, 8]}
    return with_names(parse(text, **weights)), gain[:, None] * w


@pytest.mark.parametrize("transposed", [False, True])
def test_the_worst_input_of_each_channel_and_head_nearly_reaches_its_bound(transposed):
    """The gradient of a channel is its column of weights, and a head's length grows most along a singular vector."""
    model, matrix = norm_then_heads(transposed)
    directions = [("h", column) for column in matrix.T]
    directions += [("scores", np.linalg.svd(head)[0][:, 0]) for head in np.split(matrix, 4, axis=1)]
    with Watched(model, onnx_amp.convert(model).plan) as watched:
        for name, direction in directions:
            runs = [watched.run({"x": np.float32(sign * 1e3 * direction[None])}) for sign in (-1, 1)]
            assert [watched.escapes(results) for results in runs] == [[], []]
            assert max(watched.reach(name, results[name]) for results in runs) > 0.7
