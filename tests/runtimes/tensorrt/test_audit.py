"""The audit on the real builder, with the mixed graphs written out so that each can be made wrong."""

import json

import numpy as np
import pytest

from onnx_amp.checks import Status
from onnx_amp.formats.plan import Decision, Plan, Rule
from onnx_amp.graph.load import load
from onnx_amp.operations.build import build
from onnx_amp.operations.convert import convert
from onnx_amp.options.choices import Precision
from onnx_amp.runtimes.tensorrt import audit as auditing
from onnx_amp.runtimes.tensorrt import listing
from tests.graphs import normal, parse, weight, with_names
from tests.runtimes.doubles.tensorrt import Machine

pytestmark = pytest.mark.slow

PRODUCTS = {
    "weights": ("8, 64", "MatMul(wide, w)", {"w": weight(64, 64)}),
    "activations": ("64, 64", "MatMul(wide, other)", {}),
    "convolution": ("1, 16, 8, 8", "Conv<pads=[1, 1, 1, 1]>(wide, w)", {"w": normal(16, 16, 3, 3)}),
}


def between_casts(shape, call, weights, *, guarded=False, name="kept"):
    model = parse(
        f"""g (float16[{shape}] x, float16[64, 64] x2) => (float16[{shape}] y) {{
            other = Cast<to=1>(x2)
            cast = Cast<to=1>(x)
            wide = {"Add(cast, zero)" if guarded else "Identity(cast)"}
            result = {call}
            y = Cast<to=10>(result)
        }}""",
        zero=np.float32(0),
        **weights,
    )
    model.graph.node[3].name = name
    return model


def protecting(model, *names):
    ops = {node.name: node.op_type for node in model.graph.node}
    nodes = {name: Decision(ops[name], Precision.FP32, Rule.OVERRIDE, "asked for") for name in names}
    return Plan(graph="", precision=Precision.FP16, nodes=nodes)


def audited(model, *names, **options):
    report = build(model, plan=protecting(model, *names), **options)
    [check] = report.checks
    return report.engine.audit, check


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_lone_fp32_product_is_narrowed_and_caught(product):
    audit, check = audited(between_casts(*PRODUCTS[product]), "kept")
    assert check.status is Status.FAILED
    assert [found.node for found in audit.narrowed] == ["kept"]
    assert ("16-bit product" if product == "activations" else "weights stored in 16 bits") in check.detail


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_guarded_product_stays_fp32(product):
    shape, call, weights = PRODUCTS[product]
    audit, check = audited(between_casts(shape, call, weights, guarded=True), "kept")
    assert (check.status, audit.confirmed) == (Status.PASSED, 1)
    assert audit.weight_bytes >= sum(array.nbytes for array in weights.values())


def test_an_add_that_becomes_the_bias_does_not_guard_a_convolution():
    model = parse(
        """g (float16[1, 16, 8, 8] x) => (float16[1, 16, 6, 6] y) {
            wide = Cast<to=1>(x)
            [kept] result = Conv(wide, w)
            biased = Add(result, b)
            y = Cast<to=10>(biased)
        }""",
        w=normal(16, 16, 3, 3),
        b=normal(16, 1, 1),
    )
    audit, check = audited(model, "kept")
    assert check.status is Status.FAILED
    assert audit.weight_bytes < normal(16, 16, 3, 3).nbytes


@pytest.mark.parametrize(
    "name",
    ["a]b", "x]\nName: y, LayerType: gemm, Inputs: []", "[ONNX Layer: other]", "层, 'é' \\1 (*", "a\n\nb"],
)
def test_node_names_are_only_text(name):
    audit, check = audited(between_casts(*PRODUCTS["weights"], name=name), name)
    assert check.status is Status.FAILED
    assert [kernel.nodes.count(name) for kernel in audit.kernels] == [1]


def test_a_failed_audit_writes_no_engine(tmp_path):
    _, check = audited(between_casts(*PRODUCTS["weights"]), "kept", output=tmp_path / "m.engine")
    assert check.status is Status.FAILED
    assert not list(tmp_path.iterdir())


def test_a_model_that_disagrees_with_its_plan_fails():
    _, check = audited(parse("g (float16[4, 8] x) => (float16[4, 8] y) { [kept] y = Softmax(x) }"), "kept")
    assert (check.status, "16-bit in the model itself" in check.detail) == (Status.FAILED, True)


def test_fp32_constants_confirm_a_norm_between_casts():
    statistics = {name: abs(normal(16, seed=seed)) for seed, name in enumerate(["s", "b", "m", "v"])}
    audit, check = audited(between_casts("1, 16, 8, 8", "BatchNormalization(wide, s, b, m, v)", statistics), "kept")
    assert (check.status, audit.confirmed, audit.kernels_by_precision) == (Status.PASSED, 1, {"mixed": 1})


def test_a_convolution_that_the_builder_turns_into_a_product_is_still_traced():
    """Its mention in the log has a suffix."""
    model = parse(
        """g (float16[n, 512, 28, 28] x) => (float16[n, 256, 28, 28] y) { [pointwise] y = Conv(x, w) }""",
        w=normal(256, 512, 1, 1).astype(np.float16),
    )
    kernels = build(model, min_shapes="x:1x512x28x28", max_shapes="x:8x512x28x28").engine.audit.kernels
    assert [kernel.kind for kernel in kernels if "pointwise" in kernel.nodes] == ["gemm"]


def test_what_the_listing_cannot_show_neither_fails_nor_passes():
    audit, check = audited(between_casts("8, 64", "Softmax(wide)", {}), "kept")
    assert (check.status, audit.opaque, audit.confirmed) == (Status.NOT_RUN, ["kept"], 0)
    assert "the type inside is not shown" in check.detail


def test_a_node_that_no_kernel_names_is_counted_apart():
    model = parse("g (float[8] x) => (float[8] y) { [dead] e = Exp(x) [kept] y = Log(x) }")
    audit, check = audited(model, "dead", "kept")
    assert (check.status, audit.untraced, audit.confirmed) == (Status.PASSED, ["dead"], 1)


def test_kernels_are_reported_without_a_plan():
    report = build(between_casts(*PRODUCTS["weights"]))
    assert report.checks[0].status is Status.NOT_RUN
    assert report.engine.audit.kernels_by_precision == {"fp16": 1}
    assert report.engine.audit.activation_bytes is not None


def test_an_unknown_log_is_not_run(monkeypatch):
    real = listing.from_log
    monkeypatch.setattr(
        listing, "from_log", lambda log, names: real([m.replace("LayerType", "Kind") for m in log], names)
    )
    audit, check = audited(between_casts(*PRODUCTS["weights"]), "kept")
    assert (audit, check.status) == (None, Status.NOT_RUN)


def test_with_a_gpu_the_inspector_is_read_and_the_log_is_the_fallback(monkeypatch):
    machine, model = Machine(monkeypatch), between_casts("n, 64", *PRODUCTS["weights"][1:], guarded=True)
    audit, check = audited(model, "kept", shapes="x:8x64")
    assert (audit.origin, check.status) == ("build log", Status.PASSED)

    layer = {
        "Name": "k",
        "LayerType": "gemm",
        "Weights": {"Type": "Half", "Count": 4096},
        "Metadata": "[ONNX Layer: kept]",
    }
    machine.inspector_text = json.dumps({"Layers": [layer]})
    audit, check = audited(model, "kept", shapes="x:8x64")
    assert (audit.origin, check.status) == ("inspector", Status.FAILED)


@pytest.mark.parametrize("layer", ["MatMul(x, w)", "Gemm<transB=1>(x, w, b)"])
def test_an_fp32_accumulator_costs_no_kernel_and_no_weight_memory(layer):
    model = parse(f"g (float[64,256] x) => (float[64,256] y) {{ y = {layer} }}", w=weight(256, 256), b=normal(256))
    low, asking = (build(convert(model, accumulate=each).model).engine.audit for each in ("low", "fp32"))
    assert len(asking.kernels) <= len(low.kernels)
    assert asking.weight_bytes <= 1.01 * low.weight_bytes


@pytest.mark.parametrize(
    ("tactic", "status"), [("sm80_xmma_gemm_f16f16_f16f16_f16_tn", "failed"), ("s884gemm", "passed")]
)
def test_a_product_that_asks_for_an_fp32_accumulator_is_held_to_it(tactic, status):
    model = with_names(parse("g (float[8,64] x) => (float[8,64] y) { y = MatMul(x, w) }", w=weight(64, 64)))
    result = convert(model, accumulate="fp32")
    layers = [listing.ListedLayer("product", "gemm", tactic, [], [], [], ["y"])]
    found = auditing.from_listing(layers, "inspector", None, None)
    auditing.compare_with_model(found, layers, load(result.model), result.plan, [])
    assert auditing.verdict(found, result.plan).status == status
