import json

import numpy as np
import pytest

import onnx_amp
from onnx_amp import InputError, OnnxAmpWarning
from tests.conversion import converted, kept, low, stored_types
from tests.graphs import normal, parse, weight

X = {"x": normal(4, 16)}


@pytest.fixture
def model():
    return parse(
        """g (float[4,16] x) => (float[4,16] y) {
            ["block/mm[1]"] a = MatMul(x, w1) [softmax] b = Softmax(a) ["block/mm2"] y = MatMul(b, w2) }""",
        w1=weight(16, 16),
        w2=weight(16, 16, seed=2),
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep_ops": "MatMul"}, set()),
        ({"lower_ops": ["Softmax"]}, {"block/mm[1]", "softmax", "block/mm2"}),
        ({"keep_nodes": ["block/mm[1]"]}, {"block/mm2"}),
        ({"keep_nodes": ["*2"], "lower_nodes": ["soft*"]}, {"block/mm[1]", "softmax"}),
        ({"keep_ops": ["MatMul, Softmax"], "lower_nodes": ["block/mm2"]}, {"block/mm2"}),
    ],
)
def test_overrides(model, options, expected):
    assert low(converted(model, X, **options)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_ops": ["Matmul"]}, "matches nothing.*Did you mean 'MatMul'"),
        ({"lower_nodes": ["sofmax"]}, "Did you mean 'softmax'"),
        ({"keep_ops": ["MatMul"], "lower_ops": ["Mat*"]}, "contradicts"),
        ({"keep_nodes": ["block/*"], "lower_nodes": ["block/mm2"]}, "both match 'block/mm2'"),
        ({"keep_ops": ["Softmax"], "lower_nodes": ["softmax"]}, "contradicts"),
        ({"level": "O3"}, "choose from OD, O1, O2"),
        ({"max_drift": 1e-3}, "give --data"),
        ({"weights_only": True, "io": "low"}, "cannot be combined"),
        ({"min_share": 90}, "fraction"),
    ],
)
def test_mistakes(model, options, message):
    with pytest.raises(InputError, match=message):
        onnx_amp.convert(model, **options)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("onnx_amp.module", "encoder.layer.3"),
        ("pkg.torch.onnx.name_scopes", "['', 'encoder.layer.3.dense', 'mm']"),
    ],
)
def test_nodes_match_by_module_path(model, key, value):
    model.graph.node[0].metadata_props.add(key=key, value=value)
    assert low(converted(model, keep_nodes=["encoder.layer.3.*"])) == {"block/mm2"}


def test_an_override_that_cannot_apply_or_overflows_says_so():
    model = parse("g (float a) => (float[N] y) { steps = Range(a, stop, a) y = Mul(steps, big) }", stop=9.0, big=1e9)
    with pytest.warns(OnnxAmpWarning) as heard:
        assert kept(converted(model, lower_ops=["Range", "Mul"])) == {"steps"}
    assert "'steps' stays FP32" in str(heard[0].message)
    assert "overflow to infinity" in str(heard[1].message)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_policy_file_and_flags_add_up(model, tmp_path, encoding):
    policy = tmp_path / "policy.toml"
    policy.write_bytes('level = "o2"\r\nkeep_nodes = "block/mm2"\r\n'.encode(encoding))
    assert low(converted(model, policy=policy, keep_nodes=["block/mm[1]"])) == {"softmax"}


def test_a_mistake_in_a_policy_names_the_file_and_key(model, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text('keep_op = ["Softmax"]')
    with pytest.raises(InputError, match=r"policy\.toml: unknown key 'keep_op'. Did you mean 'keep_ops'"):
        onnx_amp.convert(model, policy=policy)


def test_low_io(model):
    graph = converted(model, X, io="low").model.graph
    assert [(v.name, v.type.tensor_type.elem_type) for v in (*graph.input, *graph.output)] == [
        ("x", 10),
        ("y", 10),
    ]


@pytest.mark.parametrize(
    ("ending", "warns"),
    [("y = Mul(h, big)", True), ("s = Mul(h, big) y = Neg(s)", True), ("s = Mul(h, big) y = Tanh(s)", False)],
)
def test_low_outputs_that_may_overflow_are_named(ending, warns):
    model = parse(f"g (float[4,4] x) => (float[4,4] y) {{ h = MatMul(x, w) {ending} }}", w=weight(4, 4), big=1e6)
    warnings = onnx_amp.convert(model, io="low").report.warnings
    assert any("outputs that may not fit" in warning and "'y'" in warning for warning in warnings) == warns


def test_weights_only(model):
    result = converted(model, X, weights_only=True)
    assert set(stored_types(result.model).values()) == {"float16"}
    assert (result.report.summary.low_macs, result.report.summary.weight_share) == (0, 1)


class TestReplay:
    @pytest.fixture
    def plan(self, model, tmp_path):
        self.first = converted(model, save_plan=tmp_path / "plan.json", precision="bf16", level="O2")
        return tmp_path / "plan.json"

    def edit(self, plan, change):
        content = json.loads(plan.read_text())
        change(content)
        plan.write_text(json.dumps(content))

    def test_gives_the_same_bytes(self, model, plan):
        assert onnx_amp.convert(model, plan=plan).model.SerializeToString() == self.first.model.SerializeToString()

    def test_follows_an_edit_and_guards_it(self, model, plan):
        self.edit(plan, lambda content: content.update(io="low"))  # so that its operand is 16-bit
        self.edit(plan, lambda content: content["nodes"]["block/mm[1]"].update(precision="fp32"))
        result = onnx_amp.convert(model, plan=plan)
        assert stored_types(result.model)["w1"] == "float32"
        assert result.plan.nodes["block/mm[1]"].guard

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda c: c["nodes"].pop("softmax"), "no entry for the node 'softmax'"),
            (lambda c: c["nodes"]["softmax"].update(precision="fp8"), "nodes.softmax.precision"),
            (lambda c: c["nodes"]["softmax"].update(shifts=[1, 0]), "can be rescaled"),
            (lambda c: c["nodes"]["block/mm2"].update(shifts=[100, 100]), "beyond the range"),
            (lambda c: c.update(version=3), "Upgrade onnx_amp"),
        ],
    )
    def test_refuses_a_bad_edit(self, model, plan, change, message):
        self.edit(plan, change)
        with pytest.raises(InputError, match=message):
            onnx_amp.convert(model, plan=plan)

    def test_refuses_another_graph_but_not_other_weights(self, model, plan):
        model.graph.initializer[0].raw_data = np.ones((16, 16), np.float32).tobytes()
        assert onnx_amp.convert(model, plan=plan).report.passed
        model.graph.node[1].op_type = "Tanh"
        with pytest.raises(InputError, match="different graph"):
            onnx_amp.convert(model, plan=plan)

    def test_refuses_options_that_would_change_it(self, model, plan):
        with pytest.raises(InputError, match="--keep-ops cannot change a plan"):
            onnx_amp.convert(model, plan=plan, keep_ops=["Softmax"])


def test_a_version_1_plan_still_opens(tmp_path):
    (tmp_path / "plan.json").write_text(
        """{"version": 1, "graph": "0", "precision": "fp16", "target": "tensorrt", "io": "keep",
        "weights_only": false, "opset": null, "nodes": {
          "a": {"op": "MatMul", "precision": "fp16", "rule": "range", "reason": "rescaled", "shifts": [0, 2]},
          "b": {"op": "MatMul", "precision": "fp32", "rule": "override", "reason": "asked", "guard": true},
          "c": {"op": "Shape", "precision": null, "rule": "untouched", "reason": "no floats"}}}"""
    )
    plan = onnx_amp.Plan.load(tmp_path / "plan.json")
    assert (plan.nodes["a"].shifts, list(plan.protected())) == ((0, 2), ["b"])
