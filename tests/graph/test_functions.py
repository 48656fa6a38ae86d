"""Local functions, operators that are functions, and subgraphs that move to another opset."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import InlinePass, inliner

import onnx_amp
from onnx_amp.graph import functions
from onnx_amp.graph.limits import MAX_NESTING
from tests.conversion import converted, kept
from tests.graphs import normal, parse, weight


def function(name, body):
    return f'<domain: "l", opset_import: ["": 18, "l": 1]> {name} (a) => (b) {{ {body} }}'


def nested(depth, called_first):
    calls = " ".join(f"u{level} = l.f{level}(x)" for level in called_first)
    bodies = " ".join(function(f"f{i}", f"b = l.f{i - 1}(a)" if i else "b = Relu(a)") for i in range(depth))
    return parse(f"g (float[2] x) => (float[2] y) {{ {calls} y = l.f{depth - 1}(x) }} {bodies}", imports='"l": 1')


@pytest.mark.parametrize("called_first", [[], [10, 20]])
def test_the_nesting_limit_holds_in_any_order_of_calls(called_first):
    assert onnx_amp.convert(nested(MAX_NESTING, called_first)).report.passed
    with pytest.raises(onnx_amp.InputError, match="past the limit"):
        onnx_amp.convert(nested(MAX_NESTING + 1, called_first))


def test_a_function_that_calls_itself_is_refused():
    model = parse(f"g (float[2] x) => (float[2] y) {{ y = l.f(x) }} {function('f', 'b = l.f(a)')}", imports='"l": 1')
    with pytest.raises(onnx_amp.InputError, match="past the limit"):
        onnx_amp.convert(model)


def test_inlining_gives_the_librarys_names_in_a_few_tries_each(monkeypatch):
    calls = " ".join(f"m_{3 * i + 3} = l.f(m_{3 * i})" for i in range(200))
    body = function("f", "m = Neg(a) b = Relu(m)")
    text = f"g (float[2] m_0) => (float[2] m_600) {{ {calls} }} {body}"
    candidate, reference = (ir.from_proto(parse(text, imports='"l": 1')) for _ in range(2))
    tries = Counter()
    monkeypatch.setattr(functions, "Counter", lambda: tries)
    functions.inline_functions(candidate)
    InlinePass()(reference)
    assert [node.outputs[0].name for node in candidate.graph] == [node.outputs[0].name for node in reference.graph]
    assert len(candidate.graph) <= tries.total() <= 3 * len(candidate.graph)


def test_inlining_fails_loudly_when_the_library_drops_the_patched_function(monkeypatch):
    monkeypatch.delattr(inliner, "_make_unique_name")
    with pytest.raises(AttributeError, match="_make_unique_name"):
        functions.inline_functions(ir.from_proto(nested(2, [])))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_an_operator_whose_definition_computes_in_fp32_stays_so(precision):
    text = "g (float[2,16] x) => (float[2,16] y) { a = MatMul(x, w) y = MeanVarianceNormalization<axes=[1]>(a) }"
    model = parse(text, w=weight(16, 16))
    assert kept(converted(model, level="O2", precision=precision, lower_nodes="y")) == {"y"}
    assert kept(converted(model, level="O2", target="onnxruntime")) == {"y"}


def test_values_that_an_upgrade_adds_to_nested_graphs_get_names_of_their_own():
    def branches(level):
        def branch(n):
            inner = f"{n}1 = If(c)<{branches(f'{n}_')}>" if level == "" else f"{n}1 = Pad<pads=[0,1,0,1]>(a)"
            pad = "Pad<pads=[0,1,0,1]>"
            return f"{n} () => (float[2,?] {n}) {{ {n}0 = {pad}(a) {inner} {n} = {pad}({n}1) }}"

        return f"then_branch={branch(f'{level}p')}, else_branch={branch(f'{level}q')}"

    text = f"""g (float[2,16] x, bool c) => (float[2,22] y) {{
        h = MatMul(x, w) a = Pad<pads=[0,0,0,0]>(h) y = If(c)<{branches("")}> }}"""
    feeds = {"x": normal(2, 16), "c": np.array(True)}
    result = converted(parse(text, opset=10, w=weight(16, 16)), feeds, precision="bf16")
    assert result.plan.opset >= 13
    assert b"spare" not in result.model.SerializeToString()


@pytest.mark.parametrize("operation", [onnx_amp.build, onnx_amp.inspect, onnx_amp.convert])
def test_a_name_that_is_assigned_twice_is_bad_input(operation):
    with pytest.raises(onnx_amp.InputError, match="not a valid graph"):
        operation(parse("g (float[4] x) => (float[4] y) { a = Relu(x) a = Neg(x) y = Abs(a) }"))
