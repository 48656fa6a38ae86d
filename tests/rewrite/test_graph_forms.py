"""What real exporters and graph editors write."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import onnx_amp
from onnx_amp import InputError, OnnxAmpWarning
from tests.conversion import casts, converted, drift, kept, low, plain_session, run, stored_types
from tests.graphs import normal, parse, weight

X = {"x": normal(4, 16)}
W = weight(16, 16)


def graph(body, inputs="", outputs="float[4,16] y", after="", **options):
    return parse(f"g (float[4,16] x{inputs}) => ({outputs}) {{ {body} }} {after}", w=W, **options)


@pytest.mark.parametrize("branch", [True, False])
def test_if_with_captures(branch):
    model = graph(
        """h = MatMul(x, w)
        picked = If(c) <then_branch = a () => (float[4,16] r) { p = MatMul(h, w) r = Add(p, x) },
                        else_branch = b () => (float[4,16] r) { p = Exp(h) r = Identity(p) }>
        y = MatMul(picked, w)""",
        inputs=", bool c",
    )
    result = converted(model, {**X, "c": np.array(branch)})
    assert low(result) >= {"h", "p", "y"}
    assert stored_types(result.model) == {"w": "float16"}


LOOPS = {
    "Loop": """last, all = Loop(steps, , x) <body = b (int64 i, bool go, float[4,16] s) =>
        (bool again, float[4,16] next, float[4,16] each) { again = Identity(go) BODY }>""",
    "Scan": """last, all = Scan(x, rows) <num_scan_inputs = 1, body = b (float[4,16] s, float[16] row) =>
        (float[4,16] next, float[4,16] each) { BODY }>""",
}


@pytest.mark.parametrize("data", [None, X])
@pytest.mark.parametrize("loop", LOOPS)
def test_loops_with_carried_state(loop, data):
    body = LOOPS[loop].replace("BODY", "inner = MatMul(s, w) t = Add(inner, h) next = Tanh(t) each = Relu(inner)")
    model = graph(f"h = MatMul(x, w) {body}", outputs="float[4,16] last, float[3,4,16] all", steps=3, rows=W[:3])
    assert low(converted(model, X, data=data)) >= {"h", "inner"}


def test_each_call_of_a_function_is_planned_alone():
    model = graph(
        "[one] a = local.Layer(x, w) [two] y = local.Layer(a, w)",
        imports='"local" : 1',
        after="""<domain: "local", opset_import: ["" : 18]> Layer (v, m) => (r) {
            c = Constant<value_float = 1.7>() [mm] p = MatMul(v, m) r = Mul(p, c) }""",
    )
    result = converted(model, X, keep_nodes=["two"])
    assert [d.precision for d in result.plan.nodes.values() if d.op == "MatMul"] == ["fp16", "fp32"]


def test_sequences_and_optionals_stay_fp32():
    model = graph(
        """h = MatMul(x, w) empty = SequenceEmpty() one = SequenceInsert(empty, h) j = ConcatFromSequence<axis=0>(one)
        maybe = Optional(j) surely = OptionalGetElement(maybe) y = MatMul(surely, w)"""
    )
    assert low(converted(model, X, level="O2")) == {"h", "y"}


def sparse(name):
    values = numpy_helper.from_array(np.float32([2, 3]), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([1, 5])), [16])


@pytest.mark.parametrize(
    "attribute",
    [
        {"value_float": 1.5},
        {"value_floats": [1.5] * 16},
        {"value": helper.make_tensor("c", 1, [16], [1.5] * 16)},
        {"value": helper.make_tensor("c", 1, [256, 4, 16], [1.5] * 16384)},
        {"value": numpy_helper.from_array(normal(256, 4, 16))},
        {"sparse_value": sparse("c")},
    ],
)
def test_every_form_of_constant(attribute):
    model = graph("h = MatMul(x, w) m = Mul(h, c) p = MatMul(m, w) y = ReduceMax<keepdims=0>(p)", outputs="float y")
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], **attribute))
    result = converted(model, X)
    assert result.model.graph.node[1].attribute[0].t.data_type == onnx.TensorProto.FLOAT16
    assert len(casts(result.model)) == 2


def test_a_sparse_initializer():
    model = graph("h = MatMul(x, w) m = Mul(h, c) y = MatMul(m, w)")
    model.graph.sparse_initializer.append(sparse("c"))
    expected = plain_session(model).run(None, X)[0]
    assert drift(run(converted(model).model, X)["y"], expected) < 2e-3


def test_types_set_by_attribute():
    model = graph(
        """h = MatMul(x, w) shape = Shape(h) zeros = ConstantOfShape(shape) keep = Cast<to=1>(mask)
        like = CastLike(two, h) total = Sum(h, zeros, keep, like) y = MatMul(total, w)""",
        inputs=", bool[4,16] mask",
        two=2.0,
    )
    result = converted(model, {**X, "mask": X["x"] > 0})
    assert kept(result) == set()
    assert len(casts(result.model)) == 3


def test_a_weight_needed_in_both_types():
    model = graph("a = MatMul(x, big) b = MatMul(a, back) c = MatMul(b, big) y = MatMul(c, back)")
    model.graph.initializer.extend(
        [numpy_helper.from_array(weight(16, 128), "big"), numpy_helper.from_array(weight(128, 16), "back")]
    )
    assert stored_types(converted(model, X, keep_nodes=["c"]).model)["big"] == "float32"


def test_initializers_that_are_inputs_or_outputs():
    model = graph("y = MatMul(x, w)", inputs=", float[16,16] w", outputs="float[4,16] y, float[16,16] w, float[4,16] x")
    assert low(converted(model, {**X, "w": W * 2})) == {"y"}


def test_ir_version_3_weights_are_not_inputs():
    model = graph("y = MatMul(x, w)", inputs=", float[16,16] w", opset=7, ir_version=3)
    result = converted(model, X)
    assert [value.name for value in result.model.graph.input] == ["x"]
    assert stored_types(result.model) == {"w": "float16"}


def test_missing_repeated_and_colliding_names():
    model = graph(
        "[Cast_x_fp16] x_fp16 = MatMul(x, w) [same] y_fp16 = Clip(x_fp16, , top)"
        " [same] r = Relu(y_fp16) y = MatMul(r, w)",
        top=1.0,
    )
    result = onnx_amp.convert(model)
    assert list(result.plan.nodes) == ["Cast_x_fp16", "same", "same_1", "MatMul_y"]
    assert drift(run(result.model, X)["y"], np.clip(X["x"] @ W, 0, 1) @ W) < 2e-3


def test_unsorted_nodes_and_stale_declarations_are_mended():
    model = graph("y = MatMul(r, w) r = Relu(h) h = MatMul(x, w)")
    model.graph.value_info.extend([helper.make_tensor_value_info(name, 7, [9]) for name in ("h", "gone")])
    with pytest.warns(OnnxAmpWarning, match="mended"):
        assert low(converted(model)) == {"h", "r", "y"}


def test_a_fault_that_runs_anyway_is_kept_and_reported():
    model = graph("h = MatMul(x, w) y = Relu(h)", outputs="float[4,99] y")
    with pytest.warns(OnnxAmpWarning, match="fails ONNX's strict checker.*stays"):
        result = onnx_amp.convert(model)
    assert drift(run(result.model, X)["y"], np.maximum(X["x"] @ W, 0)) < 2e-3


@pytest.mark.parametrize(
    ("body", "message"),
    [("y = Relu(nowhere)", "nothing produces the tensor 'nowhere'"), ("a = Relu(y) y = Relu(a)", "cycle")],
)
def test_a_graph_that_cannot_run_is_refused(body, message):
    with pytest.raises(InputError, match=message):
        onnx_amp.convert(graph(body))


@pytest.mark.parametrize("lower", [None, "FastGelu"])
def test_contrib_ops(lower):
    model = graph(
        "h = MatMul(x, w) a = com.microsoft.FastGelu(h) r = Relu(a) y = MatMul(r, w)",
        imports='"com.microsoft" : 1',
    )
    assert kept(converted(model, X, lower_ops=lower)) == (set() if lower else {"a"})


@pytest.mark.parametrize("domain", ["vendor.", ""])
@pytest.mark.parametrize("lower", [None, "Plugin"])
def test_unknown_ops(domain, lower):
    model = graph(
        f"h = MatMul(x, w) [plugin] a = {domain}Plugin(h) r = Relu(a) y = MatMul(r, w)",
        imports='"vendor" : 1',
    )
    result = onnx_amp.convert(model, lower_ops=lower)
    assert kept(result) == (set() if lower else {"plugin"})
    assert [(v.name, v.type.tensor_type.elem_type) for v in result.model.graph.value_info if v.name == "a"] == [
        ("a", 10 if lower else 1)
    ]


def test_doubles_and_integers_are_left_alone():
    model = graph(
        "y = MatMul(x, w) z = Exp(d) n = Abs(i)",
        ", double[2] d, int64[2] i",
        "float[4,16] y, double[2] z, int64[2] n",
    )
    result = converted(model, level="O2")
    assert (low(result), kept(result)) == ({"y"}, set())


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_annotations_survive(precision):
    model = parse("g (float[batch,2,H,W] x) => (float[batch,2,H,W] y) { [conv] y = Conv(x, k) }", k=normal(2, 2, 1, 1))
    model.doc_string, model.producer_name, model.graph.doc_string = "about", "maker", "graph"
    model.graph.output[0].doc_string = model.graph.node[0].doc_string = "described"
    for holder in model, model.graph.node[0]:
        holder.metadata_props.add(key="labels", value="a,b")
    result = converted(model, precision=precision).model
    (conv,) = (node for node in result.graph.node if node.name == "conv")
    assert (result.doc_string, result.producer_name, result.graph.doc_string) == ("about", "maker", "graph")
    assert result.metadata_props == model.metadata_props == conv.metadata_props
    assert conv.doc_string == "described"


def test_an_onnx_ir_source_is_never_changed():
    model = ir.from_proto(parse("g (float[4,64] x) => (float[4,64] y) { y = MatMul(x, w) }", w=weight(64, 64)))
    before = ir.to_proto(model).SerializeToString()
    assert stored_types(onnx_amp.convert(model).model) == {"w": "float16"}
    assert ir.to_proto(model).SerializeToString() == before


def test_a_chain_longer_than_the_recursion_limit():
    body = " ".join(f"t{i + 1} = {'Relu' if i % 2 else 'Neg'}(t{i})" for i in range(3000))
    assert len(low(onnx_amp.convert(graph(f"t0 = MatMul(x, w) {body} y = MatMul(t3000, w)")))) == 3002


@pytest.mark.parametrize(
    "body", ["y, m, v = BatchNormalization<training_mode=1>(x, s, s, s, s)", "y = Dropout(x, half, on)"]
)
def test_a_training_graph_is_refused(body):
    with pytest.raises(InputError, match=r"training_mode on.*eval mode"):
        onnx_amp.convert(graph(body, s=np.ones(16), half=0.5, on=True))


class TestConvertedModels:
    @pytest.fixture
    def mixed(self):
        return converted(
            graph("a = MatMul(x, w) s = Softmax(a) b = MatMul(s, v) y = MatMul(b, w)", v=W.T), keep_nodes="b"
        ).model

    def test_converting_again_changes_nothing_and_says_so(self, mixed):
        with pytest.warns(OnnxAmpWarning, match="already mixed FP16"):
            assert onnx_amp.convert(mixed).model.graph.node == mixed.graph.node

    def test_overrides_still_apply(self, mixed):
        assert converted(mixed, X, lower_nodes=["b"], keep_nodes=["a"]).report.summary.ops["MatMul"].fp16 == 2

    def test_widening_leaves_no_trace(self, mixed):
        result = converted(mixed, X, precision="fp32")
        assert not casts(result.model)
        assert set(stored_types(result.model).values()) == {"float32"}

    def test_to_the_other_16_bit_type(self, mixed):
        assert converted(mixed, X, precision="bf16").report.summary.ops["MatMul"].bf16 == 3

    @pytest.mark.parametrize(("io", "element"), [("keep", 10), ("low", 1)])
    def test_widening_a_16_bit_interface(self, io, element):
        narrow = converted(graph("y = MatMul(x, w)"), io="low").model
        result = converted(narrow, X, precision="fp32", io=io)
        assert {v.type.tensor_type.elem_type for v in (*result.model.graph.input, *result.model.graph.output)} == {
            element
        }
        assert result.report.summary.low_macs == 0


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_opset_upgrade_for_bf16_keeps_the_answers(mode, op, opset):
    model = parse(
        "g (float[1,2,4,4] x) => (float[1,2,12,12] y)"
        f' {{ h = Conv(x, k) u = {op}<mode="{mode}">(h, s) y = Softmax(u) }}',
        opset=opset,
        ir_version=5,
        k=normal(2, 2, 1, 1),
        s=[1.0, 1, 3, 3],
    )
    with pytest.warns(OnnxAmpWarning, match="opset 22.*answers are unchanged"):
        result = converted(model, {"x": normal(1, 2, 4, 4)}, precision="bf16")
    assert (result.plan.opset, stored_types(result.model)["k"]) == (22, "bfloat16")


def test_an_upgrade_that_changes_the_answers_is_refused(monkeypatch):
    def relabel(model, opset):
        model.opset_import[0].version = opset  # Softmax's axis means something else from 13 on
        return model

    monkeypatch.setattr(onnx.version_converter, "convert_version", relabel)
    model = parse("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis=1>(x) }", opset=11)
    with pytest.raises(InputError, match="changes its answers"):
        onnx_amp.convert(model, precision="bf16")


def test_an_empty_first_batch_is_no_sign_of_changed_answers():
    model = parse("g (float[N,16] x) => (float[N,16] y) { h = MatMul(x, w) y = Dropout(h) }", opset=12, w=W)
    report = onnx_amp.convert(model, precision="bf16", data=[{"x": normal(0, 16)}, X]).report
    assert report.plan.opset == 13
    assert not any("run to run" in note for note in report.validation.notes)
