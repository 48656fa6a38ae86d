"""Models in each precision, through `run` to a timed engine, and then through `load`."""

import numpy as np
import pytest

import onnx_amp
from onnx_amp.checks import Status
from onnx_amp.execution.drivers import load_driver
from onnx_amp.options.choices import Precision
from onnx_amp.pipeline.recipes import load_recipe
from onnx_amp.reports.engines import engines_of
from onnx_amp.reports.headline import headline
from onnx_amp.runtimes import devices
from tests.gpu.cases import CASES

pytestmark = pytest.mark.gpu

# Fusion skips some of the emulator's roundings, and 16-bit accumulators add others.
AGREEMENT = 4.0
# Speed is recorded and not judged: it depends on the card and on who else is using it.
PIPELINE = """
stages = ["export", "convert", "validate", "build", "audit", "validate-engine", "bench"]
[bench]
min_speedup = 0
"""


class Outcome:
    """Holds what `run` made of one case."""

    def __init__(self, case, folder, cache):
        recipe = case.write(folder) if case.write else case.model
        (pipeline := folder / "pipeline.toml").write_text(PIPELINE)
        options = {"precision": case.precision, "pipeline": pipeline, "out": folder / "out", "cache_dir": cache}
        self.recipe, self.report = load_recipe(recipe), onnx_amp.run(recipe, **options)

    def path(self, role):
        assert role in self.report.files, headline(self.report).sentence
        return self.report.files[role].path

    @property
    def samples(self):
        return self.recipe.samples(load_driver(self.path("source")))


@pytest.fixture(scope="module", params=CASES, ids=str)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def outcome(case, results, tmp_path_factory):
    gpu, scheme = devices.gpus()[0], case.precision.scheme
    if not gpu.supports(case.precision.floats) or (scheme and float(gpu.capability) < scheme.least_capability):
        pytest.skip(f"{gpu.name} has no {case.precision.upper()}.")
    return Outcome(case, tmp_path_factory.mktemp(str(case)), tmp_path_factory.getbasetemp() / "cache")


def assert_as_predicted(report, measured, predicted):
    assert report.passed, headline(report).sentence
    assert predicted / AGREEMENT <= measured <= predicted * AGREEMENT


def test_engine_drift(case, outcome, record):
    report = outcome.report
    record(emulated=(report.prediction or report.validation).drift)
    assert report.prediction, headline(report).sentence  # Without one, no engine ran.
    record(runtime=report.validation.runtime, engine=report.validation.drift)
    manifests = [engine.manifest for engine in engines_of(report).values()]
    assert {manifest.eight_bit or manifest.precision for manifest in manifests} == {case.precision}
    assert_as_predicted(report, report.validation.drift, report.prediction.drift)


def test_cuda_drift(case, outcome, record):
    if case.precision != Precision.FP16:
        pytest.skip("The model was converted for TensorRT, and ONNX Runtime has fewer kernels in this precision.")
    most = outcome.recipe.options.max_new_tokens
    report = onnx_amp.validate(
        outcome.path("source"), outcome.path("model"), outcome.samples, runtime="cuda", max_new_tokens=most
    )
    record(cuda=report.validation.drift)
    assert_as_predicted(report, report.validation.drift, report.prediction.drift)


def test_inspector(case, outcome, record):
    audits = [engine.audit for engine in engines_of(outcome.report).values()]
    record(audits=[audit and audit.model_dump(mode="json", exclude={"kernels"}) for audit in audits])
    assert {audit and audit.origin for audit in audits} == {"inspector"}
    assert not [check for check in outcome.report.checks_that(Status.FAILED) if "audit" in check.name]
    if case.attention_blocks is not None:
        assert audits[0].fused_attention == case.attention_blocks


def test_timing(case, outcome, record):
    timings = outcome.report.timings
    record(timings=[timing.model_dump(mode="json") for timing in timings])
    assert timings, headline(outcome.report).sentence
    assert {timing.precision for timing in timings[::2]} == {"fp16" if case.precision.scheme else "fp32"}
    assert all(0 < timing.median_ms <= timing.p95_ms for timing in timings)


def test_load(case, outcome):
    with (
        onnx_amp.load(outcome.path("engine")) as engine,
        onnx_amp.load(outcome.path("source"), runtime="emulated") as source,
    ):
        assert engine.runtime == outcome.report.validation.runtime
        if case.prompt:
            most = outcome.recipe.options.max_new_tokens
            texts = [each.generate(case.prompt, max_new_tokens=most) for each in (engine, source)]
            assert texts[0] == texts[1] != ""
            return
        feeds = next(iter(outcome.samples)).feeds
        exact, found = source(**feeds), engine(**feeds)
        engine(**{name: np.ones_like(feed) for name, feed in feeds.items()})  # It must leave the first results alone.
    for name, result in exact.items():
        drift = np.linalg.norm(found[name] - result) / np.linalg.norm(result)
        assert drift <= AGREEMENT * outcome.report.validation.drift
