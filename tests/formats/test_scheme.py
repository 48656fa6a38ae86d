"""A number format is one Scheme."""

import json
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnx_amp
from onnx_amp.formats.scheme import SCHEMES, Granularity, Scheme
from tests.conversion import drift, run
from tests.graphs import normal, parse, saved, weight, with_names

# The scheme joins the table before anything has read it, just as an entry in its source would.
WITH_E5M2 = """
import runpy
from onnx_amp.formats.scheme import SCHEMES, Scheme

SCHEMES["e5m2"] = Scheme(
    name="e5m2",
    dtype="float8_e5m2",
    bits=8,
    largest=57344.0,
    is_integer=False,
    least_opset=21,
    default_drift=0.15,
    tensorrt_type="E5M2",
)
runpy.run_module("onnx_amp", run_name="__main__")
"""
WEIGHTS = weight(24, 24)


def layer():
    return with_names(parse("g (float[batch,24] x) => (float[batch,24] y) { y = MatMul(x, w) }", w=WEIGHTS))


def initializers(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def test_a_new_format_takes_one_scheme(tmp_path):
    x = normal(64, 24)
    np.savez(tmp_path / "rows.npz", x=x)
    source = saved(layer(), tmp_path / "net.onnx")
    files = {"-o": "e5m2.onnx", "--data": "rows.npz", "--save-plan": "plan.json", "--json": "report.json"}
    flags = [word for flag, name in files.items() for word in (flag, tmp_path / name)]
    command = [sys.executable, "-c", WITH_E5M2, "convert", source, "--precision", "e5m2", *flags]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    assert "100% of the arithmetic is in E5M2" in done.stdout

    plan, report = (json.loads((tmp_path / name).read_text()) for name in ("plan.json", "report.json"))
    assert (plan["scheme"], plan["opset"]) == ("e5m2", 21)
    assert plan["nodes"]["y"]["quantisation"]["weights"] == "e5m2 per channel"
    [check] = [each for each in report["checks"] if each["name"] == "drift of y"]
    assert (report["summary"]["ops"]["MatMul"]["e5m2"], check["limit"]) == (1, 0.15)

    model = onnx.load(tmp_path / "e5m2.onnx")
    onnx.checker.check_model(model, full_check=True)
    stored = initializers(model)
    assert stored["w_e5m2"].dtype == ml_dtypes.float8_e5m2

    def rounded(values, scale):
        return (values / np.float32(scale)).astype(ml_dtypes.float8_e5m2).astype(np.float32) * np.float32(scale)

    activation = rounded(x.astype(np.float16), plan["nodes"]["y"]["quantisation"]["scale"])
    expected = activation @ rounded(WEIGHTS, stored["w_scales"])
    assert drift(run(model, {"x": x})["y"], expected) < 5e-3
    assert check["value"] == pytest.approx(drift(expected, x @ WEIGHTS), rel=0.2)


def test_the_module_of_schemes_is_light_enough_for_help():
    program = "import sys, onnx_amp.formats.scheme; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize("granularity", sorted(set(Granularity) - {Granularity.BLOCK}))
@pytest.mark.parametrize("name", [name for name, scheme in SCHEMES.items() if scheme.bits == 8])
def test_a_scheme_is_read_from_its_spelling_and_clips_no_weight(name, granularity):
    scheme = SCHEMES[name].per(granularity)
    assert Scheme.parse(str(scheme)) == scheme
    weights = normal(4, 32, 3) * np.float32([1, 1, 100, 0])[:, None, None]
    scales = scheme.scales(weights)
    assert scales.shape == ((4,) if granularity is Granularity.CHANNEL else ())
    assert 0.99 * scheme.largest < np.abs(weights / scales.reshape(-1, 1, 1)).max() <= scheme.largest
    assert 1e-3 < drift(scheme.restored(weights), weights) < 4e-2


@pytest.mark.parametrize("granularity", [Granularity.TENSOR, Granularity.CHANNEL])
def test_weights_can_have_a_scheme_where_the_activation_has_none(granularity):
    x, scheme = normal(64, 24), SCHEMES["int8"].per(granularity)
    plan = onnx_amp.convert(layer(), precision="int8", data={"x": x}, max_drift=np.inf).plan
    alone = replace(plan.nodes["y"].quantisation, activation=None, scale=None, weights=scheme)
    plan.nodes["y"] = replace(plan.nodes["y"], quantisation=alone)
    model = onnx_amp.convert(layer(), plan=plan).model
    assert "QuantizeLinear" not in [node.op_type for node in model.graph.node]
    assert initializers(model)["w_int8"].dtype == np.int8
    assert drift(run(model, {"x": x})["y"], x @ scheme.restored(WEIGHTS.T[:, :, None])[:, :, 0].T) < 2e-3
