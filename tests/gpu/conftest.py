"""These tests are the only evidence from a real GPU, so a machine with none fails them and skips nothing."""

import json

import pytest

from onnx_amp.operations.doctor import doctor
from onnx_amp.outputs.publish import publish_text
from onnx_amp.runtimes import devices


@pytest.fixture(scope="session")
def results(request):
    """Figures by test, written to build/gpu/results.json whether or not the tests pass."""
    if reason := devices.no_gpu():
        pytest.fail(f"The GPU tests cannot run: {reason}.", pytrace=False)
    figures = {}
    yield figures
    document = {
        "version": 1,
        "environment": doctor().environment.model_dump(mode="json"),
        "failures": request.session.testsfailed,
        "tests": figures,
    }
    publish_text(request.config.rootpath / "build/gpu/results.json", json.dumps(document, indent=2) + "\n")


@pytest.fixture(autouse=True)
def record(results, request):
    """Called with a test's figures before it asserts anything about them."""
    return results.setdefault(request.node.name, {}).update
