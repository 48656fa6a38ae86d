"""Real models, from the hub to a timed engine."""

import pytest

from onnx_amp.checks import Status
from onnx_amp.execution.drivers import load_driver
from onnx_amp.operations.bench import bench
from onnx_amp.operations.build import build
from onnx_amp.operations.convert import convert
from onnx_amp.operations.validate import validate
from onnx_amp.options.declared import BuildTable
from onnx_amp.pipeline.recipes import load_recipe

pytestmark = pytest.mark.gpu

# Fusion skips some of the emulator's roundings, and 16-bit accumulators add others.
AGREEMENT = 4.0
ATTENTION_BLOCKS = {"rn50": 0, "t5": 8}


class Converted:
    def __init__(self, name, folder):
        self.name, self.recipe = name, load_recipe(name)
        self.source, self.mixed, self.engine = (folder / f for f in ("fp32.onnx", "fp16.onnx", "fp16.engine"))
        self.recipe.export(self.source)
        self.samples = self.recipe.samples(load_driver(self.source))
        self.result = convert(self.source, self.mixed, data=self.samples, runtime="emulated")


@pytest.fixture(scope="module", params=ATTENTION_BLOCKS)
def model(request, results, tmp_path_factory):
    return Converted(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def built(model):
    return build(
        model.mixed, model.engine, plan=model.result.plan, **BuildTable.among(model.recipe.options.given).given
    )


def test_the_inspector_confirms_the_plan(model, built, record):
    record(built.engine.model_dump(mode="json", exclude={"audit": {"kernels"}}), check=built.checks[0].detail)
    assert built.checks[0].status is Status.PASSED
    assert built.engine.audit.origin == "inspector"
    assert built.engine.audit.fused_attention == ATTENTION_BLOCKS[model.name]


def assert_as_predicted(model, report, record):
    measured, predicted = report.validation, model.result.report.validation
    record(runtime=measured.runtime, measured=measured.drift, emulated=predicted.drift)
    assert report.passed
    assert predicted.drift / AGREEMENT <= measured.drift <= predicted.drift * AGREEMENT


def test_the_engine_drifts_as_predicted(model, built, record):
    assert_as_predicted(model, validate(model.source, model.engine, model.samples, runtime="tensorrt"), record)


def test_onnx_runtime_drifts_as_predicted(model, record):
    assert_as_predicted(model, validate(model.source, model.mixed, model.samples, runtime="cuda"), record)


def test_both_engines_are_timed(model, built, record):
    """Speed is recorded and not judged: it depends on the card and on who else is using it."""
    shapes = {name: limits.opt for name, limits in built.engine.manifest.profile.items()}
    timings = bench([model.source, model.engine], shapes=shapes).timings
    record(timings=[timing.model_dump(mode="json") for timing in timings])
    assert [(timing.precision, timing.shapes) for timing in timings] == [("fp32", shapes), ("fp16", shapes)]
    assert all(0 < timing.median_ms <= timing.p95_ms for timing in timings)
