"""These tests are the only evidence from a real GPU, so a machine with none fails them and skips nothing."""

import json
from collections import defaultdict

import pytest

from onnx_amp.operations.doctor import doctor
from onnx_amp.outputs.publish import publish_text
from onnx_amp.runtimes import devices
from tests.gpu.table import table

_ROWS, _TABLE = pytest.StashKey[dict](), pytest.StashKey[str]()


def _rows(config):
    return config.stash.setdefault(_ROWS, defaultdict(lambda: {"outcomes": {}}))


def _case_of(item):
    return item.callspec.params.get("case") if hasattr(item, "callspec") else None


@pytest.fixture(scope="session")
def results(request):
    """Figures by test, written to build/gpu with the table, whether or not the tests pass."""
    if reason := devices.why_no_gpu():
        pytest.fail(f"The GPU tests cannot run: {reason}.", pytrace=False)
    figures, config = {}, request.config
    yield figures
    environment, rows = doctor().environment, _rows(config)
    document = {
        "version": 1,
        "environment": environment.model_dump(mode="json"),
        "failures": request.session.testsfailed,
        "tests": figures,
        "cases": {str(case): row for case, row in rows.items()},
    }
    folder = config.invocation_params.dir / "build/gpu"
    config.stash[_TABLE] = table(environment, rows)
    publish_text(folder / "results.json", json.dumps(document, indent=2) + "\n")
    publish_text(folder / "results.md", config.stash[_TABLE] + "\n")


@pytest.fixture(autouse=True)
def record(results, request):
    """Called with a test's figures before it asserts anything about them. Those of a case go to its row."""
    case = _case_of(request.node)
    return (_rows(request.config)[case] if case else results.setdefault(request.node.name, {})).update


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if (case := _case_of(item)) and (report.when == "call" or not report.passed):
        _rows(item.config)[case]["outcomes"][item.originalname.removeprefix("test_")] = report.outcome
    return report


def pytest_unconfigure(config):
    """It prints after pytest's own summary, so that the table is the last thing on the screen."""
    if _TABLE in config.stash:
        print(f"\n{config.stash[_TABLE]}")
