"""Writes JUnit XML with a test case for each check, so that a CI server lists them as it lists tests."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from onnx_amp.checks import Status
from onnx_amp.reports.report import Report
from onnx_amp.text import visible

_OUTCOMES = {Status.PASSED: "system-out", Status.FAILED: "failure", Status.NOT_RUN: "skipped"}


def to_junit(report: Report) -> str:
    cases = [(check.name, _OUTCOMES[check.status], check.detail) for check in report.checks]
    if report.stop:  # Otherwise a blocked run would be all passes and skips, which servers show as green.
        cases.append(("pipeline", "error", report.stop.message))
    outcomes = [outcome for _, outcome, _ in cases]
    totals = {
        "tests": str(len(cases)),
        "failures": str(outcomes.count("failure")),
        "errors": str(outcomes.count("error")),
        "time": f"{sum(stage.seconds for stage in report.stages):.3f}",
    }
    model = visible(report.model)
    root = Element("testsuites", totals, name=f"onnx_amp {report.command}")
    suite = SubElement(root, "testsuite", totals, name=model, skipped=str(outcomes.count("skipped")))
    for name, outcome, detail in cases:
        case = SubElement(suite, "testcase", classname=model, name=visible(name))
        message = {} if outcome == "system-out" else {"message": visible(detail)}
        SubElement(case, outcome, message).text = visible(detail)
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'
