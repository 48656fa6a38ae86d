"""Holds the target `onnxruntime` to the real CUDA provider: the installed release, and the oldest that we support.

The provider loads over libraries that do nothing, so no model is run.
"""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from onnx_amp.errors import InputError
from onnx_amp.graph.dtypes import DTYPES
from onnx_amp.graph.load import load
from onnx_amp.graph.ops import FUSED_NORMS, FUSED_POINTWISE, FUSED_PRODUCTS, SHAPE_OPS
from onnx_amp.graph.signatures import lookup
from onnx_amp.operations.convert import convert
from onnx_amp.options.choices import Precision, Target
from onnx_amp.pipeline.loadable import loaded_shapes
from onnx_amp.planning.targets import onnxruntime_loads_in_bf16, target_lacks
from onnx_amp.runtimes.sessions import Serving
from tests.analysis.random_graphs import random_graph
from tests.graphs import normal, parse, saved
from tests.planning.cuda_provider.libraries import write_libraries
from tests.programs import lacking

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"),
]

HERE = Path(__file__).parent
OLDEST = HERE.parents[1] / ".venv-onnxruntime"
OPSETS = range(7, 26)  # those that the oldest release reads
NOT_LOWERED = {
    **dict.fromkeys(SHAPE_OPS, "it reads any type as it comes"),
    **dict.fromkeys(["If", "Loop", "Scan"], "control flow keeps the types of its state"),
    "Dropout": "it has no kernel from opset 22, which BF16 convolutions need",
}


def between_layers(nodes):
    text = f"g (float[1,8,8,8] x) => (float[1,8,?,?] y) {{ a = Conv(x, k) {nodes} y = Conv(b, k) }}"
    numbers = {"one": 1.0, "two": 2.0, "eps": 1e-6, "last": [-1], "pads": [0, 0, 1, 1] * 2}
    return parse(text, opset=23, k=normal(8, 8, 1, 1), gain=normal(8), **numbers)


ROOT = "q = Pow({}, two) s = ReduceMean(q, last) e = Add(s, eps) r = Sqrt(e)"
CENTRED = f"m = ReduceMean(t, last) c = Sub(t, m) {ROOT.format('c')} u = Div(c, r)"
FORMS = {
    "MaxPool": "b = MaxPool<kernel_shape=[2,2]>(a)",
    "GlobalAveragePool": "b = GlobalAveragePool(a)",
    "Pad": "b = Pad(a, pads)",
    "ReduceMean": "b = ReduceMean(a, last)",
    "Dropout": "b = Dropout(a)",
    "Attention": "m = Relu(a) b = Attention<is_causal=1>(a, a, a, m)",
    "RMSNorm": f"t = Relu(a) {ROOT.format('t')} u = Div(t, r) b = Mul(u, gain)",
    "RMSNorm of an input": f"{ROOT.format('x')} u = Div(x, r) g = Mul(u, gain) b = Add(g, a)",
    "RMSNorm with casts": f"t = Relu(a) f = Cast<to=1>(t) {ROOT.format('f')} i = Div(one, r) u = Mul(f, i) "
    "v = Cast<to=1>(u) b = Mul(gain, v)",
    "LayerNorm": f"t = Relu(a) {CENTRED} g = Mul(u, gain) b = Add(g, gain)",
    "LayerNorm with no bias": f"t = Relu(a) {CENTRED} b = Mul(u, gain)",
}


class Release(NamedTuple):
    kernels: dict
    """By operator: whether it is CUDA's, its first and last version, and its types."""
    refusals: dict

    def has(self, op, opset, dtype, *, on_cuda=True):
        version, wanted = onnx.defs.get_schema(op, opset).since_version, f"tensor({dtype.name.lower()})"
        return any(
            is_cuda == on_cuda
            and (first == version or first < version <= last < 2**31 - 1)  # an open range holds for one version only
            and any(wanted in each for each in types.values())
            for is_cuda, first, last, types in self.kernels.get(op, ())
        )

    def keeps_its_place(self, op, opset, precision):
        """In 16 bits it loads, and stays on the device if FP32 does."""
        if self.has(op, opset, ir.DataType.FLOAT):
            return self.has(op, opset, DTYPES[precision])
        return precision is Precision.FP16 or self.has(op, opset, DTYPES[precision], on_cuda=False)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    sources = {name: between_layers(nodes) for name, nodes in FORMS.items()}
    sources |= {f"seed {seed}": random_graph(seed) for seed in range(10)}
    cases = [(name, "onnxruntime", level) for name in sources for level in ("O1", "O2")]
    cases += [(name, target, "O1") for name in FORMS for target in ("both", "tensorrt")]
    return [
        saved(
            convert(sources[name], precision="bf16", target=target, level=level).model,
            folder / f"{name} {level} {target}.onnx",
        )
        for name, target, level in cases
    ]


def asked(package, libraries, models):
    write_libraries(package, libraries)
    search = os.pathsep.join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")]))
    env = os.environ | {"LD_LIBRARY_PATH": search, "PYTHONPATH": str(package.parent)}
    command = [sys.executable, HERE / "cuda_provider/ask.py", *models]
    answer = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    kernels = {}
    for op, *kernel in answer["kernels"]:
        kernels.setdefault(op, []).append(kernel)
    return Release(kernels, {Path(model).stem: why for model, why in answer["refusals"].items() if why})


@pytest.fixture(scope="module")
def releases(models, tmp_path_factory):
    packages = [Path(onnxruntime.__file__).parent, OLDEST / "onnxruntime"]
    if not packages[-1].exists():
        lacking(f"`make {OLDEST.name}/.installed` has not been run")
    return [asked(package, tmp_path_factory.mktemp("libraries"), models) for package in packages]


def allowed_by_onnx(precision):
    """Each operator and opset at which its schema has the type."""
    for op in sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}):
        for opset in OPSETS:
            signature = lookup("", op, opset) if onnx.defs.has(op, opset) else None
            if signature and any(DTYPES[precision] in each.dtypes for each in (*signature.inputs, *signature.outputs)):
                yield op, opset


def is_lowered(op, opset, precision):
    return not target_lacks(Target.ONNXRUNTIME, ir.Node("", op, []), opset, precision)


@pytest.mark.parametrize("precision", [Precision.FP16, Precision.BF16])
def test_what_is_lowered_has_a_kernel_in_every_release(releases, precision):
    lowered = [(op, opset) for op, opset in allowed_by_onnx(precision) if is_lowered(op, opset, precision)]
    assert ("Conv", 22) in lowered
    assert not [case for case in lowered if not all(each.keeps_its_place(*case, precision) for each in releases)]


@pytest.mark.parametrize(("precision", "exceptions"), [(Precision.FP16, {}), (Precision.BF16, NOT_LOWERED)])
def test_what_has_a_kernel_in_every_release_is_lowered(releases, precision, exceptions):
    omitted = {
        op
        for op, opset in allowed_by_onnx(precision)
        if not is_lowered(op, opset, precision) and all(each.has(op, opset, DTYPES[precision]) for each in releases)
    }
    assert omitted == exceptions.keys()


def test_bf16_conversions_load(releases):
    """The provider fuses nodes as it loads, so its table of kernels does not settle this."""
    assert not [name for release in releases for name in release.refusals if not name.endswith("tensorrt")]


def is_packaged(path):
    try:
        return bool(loaded_shapes(path, load(path), Serving()))
    except InputError:
        return False


def test_no_model_that_a_release_refuses_is_packaged(models, releases):
    refused = {name for release in releases for name in release.refusals}
    blocked = {path.stem for path in models if not is_packaged(path)}
    assert refused and refused <= blocked
    assert all(name.endswith("tensorrt") for name in blocked)


def test_what_is_said_to_load_in_bf16_has_a_kernel_in_every_release(releases):
    """This covers ONNX Runtime's own operators, and those that the planner leaves alone."""
    nodes = {op: ir.Node(*op.rpartition(".")[::2], []) for release in releases for op in release.kernels}
    said = [op for op, node in nodes.items() if onnxruntime_loads_in_bf16(node)]
    assert "com.microsoft.FastGelu" in said
    assert not [op for op in said for each in releases if "tensor(bfloat16)" not in str(each.kernels.get(op))]


def test_the_fused_operators_that_go_to_fp16_have_a_kernel_in_every_release(releases):
    def on_cuda(release, op):
        return [types for is_cuda, _, _, types in release.kernels.get(op, ()) if is_cuda]

    fused = FUSED_PRODUCTS | FUSED_NORMS | FUSED_POINTWISE
    assert not [op for op in fused for each in releases if "tensor(float16)" not in str(on_cuda(each, op))]
