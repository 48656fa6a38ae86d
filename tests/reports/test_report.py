import json
import math
from pathlib import Path

import jsonschema
import pytest

from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError
from onnx_amp.reports.headline import headline
from onnx_amp.reports.report import Report, Stop
from onnx_amp.reports.schema import report_schema
from tests.reports.examples import full_report, timings, validation

SCHEMA = Path(__file__).parents[2] / "docs" / "report.schema.json"
VERSION_1 = Path(__file__).with_name("report-v1.json")
NO_GPU = Stop(message="There is no GPU.", exit_status=3)


@pytest.mark.parametrize(
    ("command", "statuses", "parts", "verdict", "word", "exit_status"),
    [
        ("run", ["passed", "not run"], {"validation": validation()}, "passed", "Passed", 0),
        ("run", ["passed", "failed"], {"validation": validation()}, "failed", "Failed", 1),
        ("run", ["passed"], {"validation": validation(), "stop": NO_GPU}, "blocked", "Blocked", 3),
        ("run", ["failed"], {"stop": NO_GPU}, "failed", "Failed", 1),
        ("run", ["passed", "not run"], {}, "unchecked", "Not validated", 0),
        ("convert", [], {}, "unchecked", "Not validated", 0),
        ("build", ["not run"], {}, "unchecked", "Done", 0),
        ("export", ["passed"], {}, "passed", "Passed", 0),
    ],
)
def test_verdict(command, statuses, parts, verdict, word, exit_status):
    checks = [Check(name="check", status=Status(status), detail="detail") for status in statuses]
    report = Report(command=command, model="m", checks=checks, **parts)
    assert (report.verdict, headline(report).word, report.exit_status) == (verdict, word, exit_status)
    assert report.passed == (exit_status == 0)


def test_the_published_schema_is_current():
    assert json.loads(SCHEMA.read_text()) == report_schema(), (
        "Run: python -m onnx_amp.reports.schema > docs/report.schema.json"
    )


@pytest.mark.parametrize("drift", [1e-3, math.inf])
def test_json_is_strict_fits_the_schema_and_reads_back(tmp_path, drift):
    report = full_report(drift=drift)
    report.timings = timings()
    (path := tmp_path / "report.json").write_text(report.model_dump_json())

    jsonschema.validate(json.loads(path.read_text(), parse_constant=pytest.fail), report_schema())
    assert Report.load(path) == report


def test_the_schema_refuses_other_text_for_a_figure():
    content = json.loads(full_report().model_dump_json())
    content["checks"][0]["value"] = "small"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(content, report_schema())


def test_a_stored_version_1_report_still_reads():
    """Teams keep these as baselines. Never regenerate the file: add one for each new version."""
    report = Report.load(VERSION_1)
    # The plan inside it has a version of its own, and the schema describes the newest.
    migrated = {"plan": report.model_dump(mode="json")["plan"]}
    jsonschema.validate(json.loads(VERSION_1.read_text()) | migrated, report_schema())
    assert report.verdict == "passed"
    assert 0 < report.validation.drift < 1e-2
    assert report.summary.mac_share == 1
    assert report.engine.audit.kernels


def test_a_newer_version_asks_for_an_upgrade(tmp_path):
    (path := tmp_path / "report.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="Upgrade onnx_amp"):
        Report.load(path)
