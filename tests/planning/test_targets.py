"""Graphs that build in FP32, and whose conversions need a rule of the target's to build too."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnx_amp
from onnx_amp.operations.build import build
from onnx_amp.operations.convert import convert
from onnx_amp.options.choices import Target
from tests.conversion import converted, drift, kept, low, run
from tests.graphs import all_nodes, normal, parse, weight, with_names

_CONSTANTS = {
    **{name: weight(128, 128, seed) for seed, name in enumerate(["w", "wq", "wk", "wv"])},
    "gates": normal(1, 384, 128, scale=0.1),
    "causal": np.triu(np.full((16, 16), -1e9), 1),
    "first": [0],
    "second": [1],
    "three": 3,
    "always": True,
}
_ATTENTION = """q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) {}
    guarded = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v, {}) y = MatMul(guarded, w)"""
_SCAN = """start = ReduceMax<keepdims=0>(x, {first}) guarded, y = Scan(start, x) <num_scan_inputs=1,
    scan_input_axes=[{axis}], scan_output_axes=[{axis}], body = b (float[?,?] state, float[?,?] piece)
    => (float[?,?] next, float[?,?] out) {{ {body} }}>"""
_GRU = "guarded = GRU<hidden_size=128>({}, gates, gates) y = Squeeze(guarded, second)"

# The nodes, the options, and the layers that must be 16-bit all the same.
GUARDED = {
    "Attention with a constant mask": (_ATTENTION.format("", "causal"), {}, {"q", "k", "v", "y"}),
    "a kept Attention with a 16-bit mask": (
        _ATTENTION.format("t = Transpose<perm=[0,2,1]>(k) pairs = MatMul(q, t) m = Unsqueeze(pairs, second)", "m"),
        {"keep_ops": ["Attention"]},
        {"q", "k", "v", "pairs", "y"},
    ),
    "a GRU after a BF16 layer": (f"h = MatMul(x, w) r = Relu(h) {_GRU.format('r')}", {"precision": "bf16"}, {"h"}),
    "a GRU with BF16 inputs": (_GRU.format("x"), {"precision": "bf16", "io": "low"}, set()),
    "a recurrence as a Scan": (
        _SCAN.format(
            first="first",
            axis=0,
            body="a = MatMul(state, w) c = MatMul(piece, w) d = Add(a, c) next = Tanh(d) out = MatMul(next, w)",
        ),
        {},
        {"a", "c", "out"},
    ),
    "a slice as a bias": (
        _SCAN.format(first="second", axis=1, body="a = Gemm(state, w, piece) next = Relu(a) out = Identity(next)"),
        {},
        {"a"},
    ),
    "a Loop that stacks the same result": (
        """guarded, all = Loop(three, always, x) <body = b (int64 i, bool go, float[?,?,?] state)
            => (bool on, float[?,?,?] next, float[?,?,?] out)
            { on = Identity(go) next = Tanh(state) out = MatMul(x, w) }>
        y = ReduceMax<keepdims=0>(all, first)""",
        {},
        {"out"},
    ),
}


def graph_of(nodes):
    constants = {name: value for name, value in _CONSTANTS.items() if name in nodes}
    return parse(f"g (float[2,16,128] x) => (float[2,16,128] y) {{ {nodes} }}", opset=23, **constants)


@pytest.mark.slow
@pytest.mark.parametrize("case", GUARDED)
def test_it_builds_with_its_layers_in_16_bits(case):
    nodes, options, layers = GUARDED[case]
    result = converted(graph_of(nodes), {"x": normal(2, 16, 128)}, within=2e-2, **options)
    assert layers <= low(result)
    assert build(result.model, plan=result.plan).passed


@pytest.mark.parametrize("case", GUARDED)
def test_guards_replay_and_are_not_added_twice(case):
    nodes, options, _ = GUARDED[case]
    first = converted(graph_of(nodes), **options)
    assert first.plan.nodes["guarded"].guard
    assert convert(with_names(graph_of(nodes)), plan=first.plan).model == first.model
    again = convert(first.model, **options).model
    assert len(list(all_nodes(again.graph))) == len(list(all_nodes(first.model.graph)))


@pytest.mark.slow
def test_a_loop_in_a_branch_builds_with_only_its_start_in_fp32():
    nodes = """most = ReduceMax<keepdims=0>(x) flag = Cast<to=9>(most)
        y = If(flag) <else_branch = e () => (float[?,?,?] other) { other = Identity(x) },
            then_branch = t () => (float[?,?,?] end) {
                end = Loop(three, always, x) <body = b (int64 i, bool go, float[?,?,?] state)
                    => (bool on, float[?,?,?] next)
                    { on = Identity(go) met = Add(state, x) a = MatMul(met, w) next = Tanh(a) }> }>"""
    result = converted(graph_of(nodes), level="O2")
    assert kept(result) == {"met", "end", "other", "y"}
    assert build(result.model, plan=result.plan).passed


@pytest.mark.slow
def test_a_branch_that_returns_a_view_of_a_convolution_builds():
    """The builder's fault comes and goes with what lies around the If, so none of this is spare."""
    model = parse(
        """g (float[2,16,12] x, bool flag) => (float[2,16,12] y) {
            outer = If(flag) <else_branch = e () => (float[?,?,?] other) { other = MatMul(x, w) },
            then_branch = t () => (float[?,?,?] inner) { most = ReduceMax<keepdims=0>(x) large = Greater(most, two)
                inner = If(large) <then_branch = t2 () => (float[?,?,?] dense) { dense = MatMul(x, w) },
                else_branch = e2 () => (float[?,?,?] view) {
                    t = Transpose<perm=[0,2,1]>(x) i = Unsqueeze(t, last) c = Conv<pads=[1,1,1,1]>(i, k)
                    n = BatchNormalization(c, v, v, v, v) r = Relu(n) s = Squeeze(r, last)
                    view = Transpose<perm=[0,2,1]>(s) }> }>
            whole = Cast<to=3>(outer) twice = Add(whole, whole) y = Cast<to=1>(twice) }""",
        opset=23,
        w=weight(12, 12),
        k=normal(12, 12, 3, 3),
        v=abs(normal(12)),
        last=[-1],
        two=2.0,
    )
    result = converted(model)
    assert {"c", "dense", "other"} <= low(result)
    assert build(result.model, plan=result.plan).passed


@pytest.mark.parametrize("returned", ["next, next", "next, piece"])
def test_a_guard_leaves_a_result_that_is_also_a_state_or_a_slice_intact(returned):
    outputs = ", ".join(f"float[16,128] {name}" for name in returned.split(", "))
    nodes = f"""start = ReduceMax<keepdims=0>(x, first) end, y = Scan(start, x) <num_scan_inputs=1,
        body = b (float[16,128] state, float[16,128] piece) => ({outputs})
        {{ a = MatMul(state, w) next = Add(a, piece) }}>"""
    model, feeds = graph_of(nodes), {"x": normal(2, 16, 128)}
    result = converted(model)
    [expected] = ReferenceEvaluator(model).run(None, feeds)  # ONNX Runtime gets this source wrong
    assert result.plan.nodes["end"].guard
    assert drift(run(result.model, feeds)["y"], expected) < 1e-2


@pytest.mark.parametrize("options", [{"target": "onnxruntime"}, {"keep_ops": ["MatMul", "Add", "Tanh"]}])
def test_a_loop_is_guarded_only_against_tensorrt_and_a_cast(options):
    result = converted(graph_of(GUARDED["a recurrence as a Scan"][0]), **options)
    assert not result.plan.nodes["guarded"].guard


@pytest.mark.parametrize(("opset", "is_low"), [(11, False), (12, True)])
def test_fp16_that_would_leave_the_cuda_provider_is_not_lowered(opset, is_low):
    text = "g (float[2,8] x) => (float[2,8] y) { a = MatMul(x, w) clip = Clip(a, zero) y = MatMul(clip, w) }"
    result = converted(parse(text, opset=opset, w=weight(8, 8), zero=0.0), target="onnxruntime")
    assert ("clip" in low(result)) is is_low


@pytest.mark.parametrize(
    ("node", "options", "is_low"),
    [
        ("STFT(x, step, , step)", {}, False),
        ("STFT(x, step, , step)", {"target": "onnxruntime"}, True),
        ("GridSample(image, grid)", {"precision": "bf16"}, False),
        ("GridSample(image, grid)", {}, True),
    ],
)
def test_what_the_parser_lists_as_fp32_is_not_lowered(node, options, is_low):
    inputs = "float[1,64,1] x, float[1,2,4,4] image, float[1,4,4,2] grid"
    model = with_names(parse(f"g ({inputs}) => (float[?,?,?,?] y) {{ y = {node} }}", opset=28, ir_version=13, step=16))
    result = convert(model, lower_ops=[model.graph.node[0].op_type], **options)
    assert (low(result) if is_low else kept(result)) == {"y"}


def test_a_stored_plan_that_lowers_what_the_target_lacks_is_still_replayed():
    text = "g (float[1,8,8,8] x) => (float[1,8,1,1] y) { a = Conv(x, k) p = GlobalAveragePool(a) y = Conv(p, k) }"
    model = with_names(parse(text, opset=22, k=normal(8, 8, 1, 1)))
    earlier = onnx_amp.convert(model, precision="bf16", level="O2").plan.model_copy(
        update={"target": Target.ONNXRUNTIME}
    )
    result = onnx_amp.convert(model, plan=earlier)
    assert [(plan.nodes["a"].is_low, plan.nodes["p"].is_low) for plan in (earlier, result.plan)] == [
        (True, True),
        (True, False),
    ]
    assert any("must stay FP32" in warning for warning in result.report.warnings)
