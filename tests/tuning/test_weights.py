"""Weights in 4 or 8 bits, with FP16 activations."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnx_amp
from onnx_amp.errors import InputError
from onnx_amp.formats.plan import Quantisation
from onnx_amp.formats.scheme import SCHEMES
from onnx_amp.planning.rounding import InputMoments, rounded_in_blocks
from onnx_amp.runtimes.sessions import Serving
from tests.command_line import in_process
from tests.conversion import converted, drift, run, stored_types
from tests.generators import PROMPTS, encoder_decoder
from tests.graphs import normal, parse, saved, weight, with_names

INF = float("inf")
MIXING = weight(128, 128, 9) * np.geomspace(3, 0.05, 128, dtype=np.float32)[:, None]


def rows(count, seed):
    """The inputs vary together, as real activations do."""
    return normal(count, 128, seed=seed) @ MIXING


DATA = [{"x": rows(128, seed)} for seed in range(4)]
OTHER = {"x": rows(64, 99)}


def layers(nodes, outputs=128, **weights):
    return with_names(parse(f"g (float[n, 128] x) => (float[n, {outputs}] y) {{ {nodes} }}", **weights))


def perceptron(first=None):
    weights = {"v": weight(128, 128, 1) if first is None else first, "w": weight(128, 128, 2)}
    return layers("h = MatMul(x, v) r = Relu(h) y = MatMul(r, w)", **weights)


def branches(*gains):
    """Each branch errs alike, and its gain says how much that counts."""
    nodes = " ".join(f"b{n} = MatMul(x, w{n})" for n in range(len(gains)))
    weights = {f"w{n}": gain * weight(128, 128, n) for n, gain in enumerate(gains)}
    return layers(f"{nodes} y = Sum({', '.join(f'b{n}' for n in range(len(gains)))})", **weights)


def int4(model, **options):
    return converted(model, **{"precision": "int4", "data": DATA, "max_drift": INF} | options)


def widths(result):
    return {name: each.stored_as for name, each in result.plan.nodes.items() if each.op in ("Conv", "Gemm", "MatMul")}


def to_nearest(weights):
    blocks = weights.reshape(-1, 64, weights.shape[1])
    scales = np.abs(blocks).max(1, keepdims=True) / 7
    return (np.rint(blocks / scales) * scales).reshape(weights.shape)


def test_rounding_beats_the_nearest_on_other_rows():
    weights = weight(128, 96)
    steps, scales = rounded_in_blocks(weights.T, InputMoments([rows(512, 0)], 128), SCHEMES["int4"])
    assert (steps.min(), steps.max(), scales.shape, scales.dtype) == (-8, 7, (96, 2), np.float16) and scales.min() > 0
    exact, ours = OTHER["x"] @ weights, OTHER["x"] @ (steps * scales.repeat(64, 1)).T
    assert drift(ours, exact) < 0.6 * drift(OTHER["x"] @ to_nearest(weights), exact)


@pytest.mark.parametrize("seen", [np.zeros((8, 128), np.float32), rows(3, 0), np.ones((64, 128), np.float32)])
def test_rows_that_show_little_do_no_harm(seen):
    weights = weight(128, 96) * np.float32([0, *[1] * 95])
    steps, scales = rounded_in_blocks(weights.T, InputMoments([seen], 128), SCHEMES["int4"])
    assert scales.min() > 0 and drift((steps * scales.repeat(64, 1)).T, weights) < 0.13


@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime", "both"])
def test_every_layer_goes_to_blocks_of_4_bits(target):
    result = int4(perceptron(), target=target, min_share=1)
    restoring = [node for node in result.model.graph.node if node.op_type == "DequantizeLinear"]
    assert [{each.name: each.i for each in node.attribute} for node in restoring] == [{"axis": 0, "block_size": 64}] * 2
    assert sorted(stored_types(result.model).values()) == ["float16", "float16", "int4", "int4"]
    assert result.report.summary.bytes_by_bits == {4: 128 * 128, 16: 2 * 2 * 128 * 2}
    assert 0.02 < drift(run(result.model, OTHER)["y"], run(perceptron(), OTHER)["y"]) < 0.1
    assert result.report.quantising.search.held_out_samples == 2
    assert Serving.of(result.model).optimises_graph


def test_the_search_gives_each_layer_the_bits_that_it_needs():
    result = int4(branches(1, 0.2, 0.01), max_drift=4e-3)
    assert widths(result) == {"b0": "fp16", "b1": "int8", "b2": "int4"}
    assert result.plan.nodes["b1"].reason == "the budget is missed with its weights in 4 bits"
    assert result.report.validation.drift < 4e-3 and result.report.quantising.search.kept == ["b0"]
    with pytest.raises(onnx_amp.BudgetError, match=r"33.3% of multiply-accumulates read 4-bit weights"):
        int4(branches(1, 0.2, 0.01), max_drift=4e-3, min_share=0.5)


def test_a_lowered_layer_is_not_the_searchs_to_move():
    assert widths(int4(branches(1, 0.2), max_drift=2e-2, lower_nodes="b1")) == {"b0": "int8", "b1": "int4"}


@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_weights_only_starts_from_8_bits(target):
    result = converted(branches(1, 0.2), precision="int8", weights_only=True, data=DATA, max_drift=4e-3, target=target)
    assert widths(result) == {"b0": "fp16", "b1": "int8"}
    assert "QuantizeLinear" not in [node.op_type for node in result.model.graph.node]
    assert onnx_amp.convert(branches(1, 0.2), plan=result.plan).model == result.model


FORMS = {
    "a Gemm": ("y = Gemm<transB=1>(x, w, b)", 96, {"w": weight(96, 128), "b": normal(96)}),
    "a Transpose": ("t = Transpose(w) y = MatMul(x, t)", 96, {"w": weight(96, 128)}),
    "an odd number of outputs": ("y = MatMul(x, w)", 97, {"w": weight(128, 97)}),
    "and a bias": ("y = Gemm<transB=1>(x, w, b)", 97, {"w": weight(97, 128), "b": normal(97)}),
    "rescaled": ("y = MatMul(x, w)", 96, {"w": 1e5 * weight(128, 96)}),
    "shared": ("h = MatMul(x, w) r = Relu(h) y = MatMul(r, w)", 128, {"w": weight(128, 128)}),
    "two blocks of 32": ("h = MatMul(x, v) y = MatMul(h, w)", 96, {"v": weight(128, 64), "w": weight(64, 96)}),
}


@pytest.mark.parametrize(("precision", "within"), [("int4", 0.13), ("int8", 0.012)])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_layer_is_packed_and_stored_once(form, precision, within):
    nodes, outputs, weights = FORMS[form]
    model = layers(nodes, outputs, **weights)
    result = int4(model, precision=precision, weights_only=True, feeds=OTHER, within=within)
    assert set(widths(result).values()) == {precision}
    assert list(stored_types(result.model).values()).count("int4") == (precision == "int4") * len(
        weights.keys() - {"b"}
    )
    assert (form == "rescaled") == any(each.shifts for each in result.plan.nodes.values())


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "accumulate"), [("int4", "auto"), ("int4", "fp32"), ("int8", "auto")])
@pytest.mark.parametrize("form", ["and a bias", "rescaled", "two blocks of 32"])
def test_the_engine_unpacks_each_weight_inside_its_product(form, precision, accumulate):
    nodes, outputs, weights = FORMS[form]
    result = int4(layers(nodes, outputs, **weights), precision=precision, weights_only=True, accumulate=accumulate)
    report = onnx_amp.build(result.model, None, plan=result.plan, shapes="x:4x128")
    [check] = [each for each in report.checks if each.name == "engine audit of packed weights"]
    assert check.status == "passed" and report.engine.audit.unpacked_inside == len(widths(result))
    assert report.engine.beside_fp16 is None and not report.warnings


@pytest.mark.slow
def test_the_audit_names_a_kernel_that_only_unpacks():
    nodes, _, weights = FORMS["shared"]
    report = onnx_amp.build(int4(layers(nodes, **weights)).model, None, shapes="x:4x128")
    [check] = [each for each in report.checks if each.name == "engine audit of packed weights"]
    assert check.status == "not run" and "a kernel that only unpacks for h, y" in check.detail


WITH_IDS = [each | {"ids": np.arange(128) % 97} for each in DATA]


def with_a_table(head):
    """The last layer reads the table itself, or holds its own copy of it."""
    text = f"g (int64[n] ids, float[n, 128] x) => (float[n, 97] y) {{ e = Gather(table, ids) s = Add(e, x) {head} }}"
    weights = {"table": weight(97, 128), "copy": weight(97, 128).T.copy()}
    return with_names(parse(text, **{name: each for name, each in weights.items() if name in text}))


HEADS = ["t = Transpose(table) y = MatMul(s, t)", "y = MatMul(s, copy)", "y = Gemm<transB=1>(s, table)"]


@pytest.mark.parametrize("head", HEADS)
def test_a_table_and_the_layer_that_shares_it_are_stored_once(head):
    result = int4(with_a_table(head), data=WITH_IDS, feeds=WITH_IDS[0], within=0.012)
    assert [result.plan.nodes[name].stored_as for name in "ey"] == ["int8", "int8"]
    assert [list(each.dims) for each in result.model.graph.initializer if len(each.dims) > 1] == [[98, 128]]
    assert onnx_amp.convert(with_a_table(head), plan=result.plan).model == result.model


@pytest.mark.slow
def test_the_engine_unpacks_only_the_rows_of_a_table_that_it_reads():
    model = int4(with_a_table(HEADS[1]), data=WITH_IDS).model
    audit = onnx_amp.build(model, None, shapes="ids:4,x:4x128").engine.audit
    assert (audit.unpacked_inside, audit.unpacked_apart) == (2, [])


def test_a_table_that_a_branch_reads_stays_in_16_bits():
    text = """g (int64[n] ids, float[n, 128] x) => (float[n, 97] y) {
        first = ReduceMin<keepdims=0>(ids) c = Cast<to=9>(first)
        e = If(c) <then_branch = a () => (float[n, 128] p) { p = Gather(table, ids) },
                   else_branch = b () => (float[n, 128] q) { q = Gather(table, ids) }>
        s = Add(e, x) y = MatMul(s, copy) }"""
    result = int4(with_names(parse(text, table=weight(97, 128), copy=weight(97, 128).T.copy())), data=WITH_IDS)
    lookups = [each for each in result.plan.nodes.values() if each.op == "Gather"]
    assert [each.quantisation for each in lookups] == [None, None]
    assert any("a table that a branch reads" in each.reason for each in lookups)
    assert widths(result) == {"y": "int4"}


def test_what_gains_nothing_is_left_with_its_reason():
    text = """g (int64[n] ids, float[n, 128] x) => (float[n, 128] y, float[n, 16, 1] z) {
        e = Gather(table, ids) s = Add(e, x) t = Transpose(table) y = MatMul(s, t)
        h = MatMul(x, v) odd = MatMul(h, w) u = Unsqueeze(odd, last) z = Conv(u, k) }"""
    weights = {
        "table": weight(128, 128),
        "v": weight(128, 40),
        "w": weight(40, 32),
        "k": normal(16, 32, 1),
        "last": [2],
    }
    result = int4(with_names(parse(text, **weights)), data=WITH_IDS, target="onnxruntime")
    assert widths(result) == {"y": "fp16", "h": "int4", "odd": "int8", "z": "fp16"}
    reasons = {name: result.plan.nodes[name].reason for name in ("y", "odd", "z")}
    assert "also a table" in reasons["y"] and "fill no blocks" in reasons["odd"] and "convolution" in reasons["z"]


def test_the_proof_is_for_the_rounded_weights():
    """Each small weight is rounded up to a whole step, so the sum's bound grows."""
    ranges = {"input_range": "x=-100:100"}
    weights = np.where(np.arange(128)[:, None] % 64, 0.6, 7.0).astype(np.float32) * np.ones((1, 128), np.float32)
    model, data = layers("y = MatMul(x, w)", w=weights), [{"x": normal(128, 128, seed=seed)} for seed in range(4)]
    result = int4(model, data=data, **ranges)
    [bound] = [each.peak for each in result.report.bounds if each.tensor == "y"]
    assert result.report.proof.first is None
    assert 100 * weights.sum(0).max() * 1.02 < run(result.model, {"x": np.full((1, 128), 100.0)})["y"].max() <= bound


def test_a_plan_replays_with_samples_and_says_so_without(tmp_path):
    result = int4(branches(1, 0.2, 0.01), max_drift=4e-3, save_plan=tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["nodes"]["b2"]["quantisation"] == {
        "weights": "int4 per block"
    }
    assert onnx_amp.convert(branches(1, 0.2, 0.01), plan=tmp_path / "plan.json", data=DATA).model == result.model
    retrained = onnx_amp.convert(branches(0.5, 0.1, 0.02), plan=result.plan, data=DATA)
    assert widths(retrained) == widths(result) and retrained.report.validation.drift < 1e-2
    with pytest.raises(InputError, match=r"rounded by what each layer reads.*Give --data"):
        onnx_amp.convert(branches(1, 0.2, 0.01), plan=result.plan)


def test_an_entry_that_was_edited_wrongly_is_refused():
    plan = int4(perceptron()).plan
    plan.nodes["y"] = replace(plan.nodes["y"], quantisation=Quantisation(SCHEMES["int8"], SCHEMES["int4"], 0.1))
    with pytest.raises(InputError, match="'y' cannot be applied: it can have only weights, in 'int4 per block' or"):
        onnx_amp.convert(perceptron(), plan=plan, data=DATA)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "needs samples"),
        ({"precision": "int4", "data": "random"}, "4-bit scales cannot come from"),
        ({"precision": "int4", "data": DATA[:1]}, "4 bits must be judged on other samples"),
        ({"precision": "fp8", "weights_only": True, "data": DATA}, "Choose int8 or int4"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        onnx_amp.convert(perceptron(), **options)


def test_validate_holds_packed_weights_to_their_own_budget_only_if_the_source_has_none():
    packed = int4(branches(1, 0.2), max_drift=2e-2, lower_nodes="b1").model
    report = onnx_amp.validate(branches(1, 0.2), packed, DATA, min_share=0.5)
    assert report.passed and report.validation.drift_limit == 2e-2
    assert onnx_amp.validate(packed, packed, DATA).validation.drift_limit == 1e-2


def test_a_folder_rounds_and_stores_each_weight_once(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.generators.WIDTH", 32)
    source, prompts = encoder_decoder(tmp_path / "source"), [{k: v[n::4] for k, v in PROMPTS.items()} for n in range(4)]
    result = onnx_amp.convert(source, tmp_path / "out", precision="int4", data=prompts, max_drift=INF, max_new_tokens=4)
    stored = {
        path.name: [
            each.raw_data for each in onnx.load(path).graph.initializer if each.data_type == onnx.TensorProto.INT4
        ]
        for path in (tmp_path / "out").glob("decoder*")
    }
    assert sorted(stored["decoder_model_merged.onnx"]) == sorted(stored["decoder_model.onnx"])
    assert len(stored["decoder_model.onnx"]) == 6 and set(stored["decoder_with_past_model.onnx"]) < set(
        stored["decoder_model.onnx"]
    )
    assert result.report.validation.task.metrics["mean-kl"].value > 1e-3
    default = onnx_amp.convert(source, precision="int4", data=prompts, max_new_tokens=4).report
    assert default.validation.task.metrics["mean-kl"].value <= 2.5e-2 and default.summary.packed_macs


def test_rescaled_weights_that_two_branches_share_are_stored_once(tmp_path):
    source = encoder_decoder(tmp_path / "source", separate=False, head=1e5 * weight(16, 64))
    result = onnx_amp.convert(source, tmp_path / "out")
    assert sum(bool(each.shifts) for each in result.plan.nodes.values()) == 2
    weights = onnx.load(tmp_path / "out/decoder_model_merged.onnx").graph.initializer
    assert [list(each.dims) for each in weights].count([16, 64]) == 1


def test_the_command_shows_the_bytes_at_each_width(tmp_path):
    saved(branches(1, 0.2, 0.01), tmp_path / "model.onnx")
    np.savez(tmp_path / "rows.npz", x=rows(512, 0))
    flags = "--precision", "int4", "--data", "rows.npz", "--max-drift", "4e-3", "--html", "report.html"
    done = in_process("convert", "model.onnx", "-o", "int4.onnx", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    sizes = "8.2 kB in 4 bits, 16.4 kB in 8 bits, 33.5 kB in 16 bits"
    assert sizes in done.stdout and sizes in (tmp_path / "report.html").read_text()
    assert "Only 33.3% of the work reads 4-bit weights" in " ".join(done.stdout.split())
