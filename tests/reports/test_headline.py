import pytest

from onnx_amp.checks import Check, Status
from onnx_amp.exporters.result import Export
from onnx_amp.metrics.result import TaskResult, Validation
from onnx_amp.reports.headline import headline
from onnx_amp.reports.report import Report, Stop


def exported(left_out):
    return Export(source="hf:a/b", exporter="none", path="", size=0, opset=20, inputs=[], outputs=[], left_out=left_out)


@pytest.mark.parametrize(
    ("parts", "word"),
    [
        ({"command": "export", "checks": [Check(name="export", status=Status.PASSED, detail="same")]}, "Passed"),
        ({"command": "run", "checks": [Check(name="drift", status=Status.FAILED, detail="far")]}, "Failed"),
        ({"command": "run", "stop": Stop(message="No GPU.", exit_status=3)}, "Blocked"),
        ({"command": "run"}, "Not validated"),
    ],
)
def test_every_verdict_names_what_the_export_left_out(parts, word):
    whole = headline(Report(model="m", export=exported(None), **parts))
    part = headline(Report(model="m", export=exported("the decoder of T5"), **parts))

    assert "leaves out" not in whole.sentence
    assert part == (word, f"{whole.sentence} The export leaves out the decoder of T5.")


def test_it_is_named_even_with_no_verdict():
    report = Report(command="export", model="m", export=exported("the head of Net"))
    assert headline(report) == ("Done", "The export leaves out the head of Net.")


def test_a_verdict_by_a_task_names_it_and_no_drift_budget():
    task = TaskResult(name="object-detection", outputs=["boxes"], assumed="rows", replaces_limits=True)
    validation = Validation(runtime="the CPU", data="photos", samples=8, task=task)
    checks = [Check(name="boxes-lost", status=Status.PASSED, detail="0")]
    sentence = headline(Report(command="validate", model="m", checks=checks, validation=validation)).sentence
    assert "judged by the limits for object-detection" in sentence
    assert "budget" not in sentence
