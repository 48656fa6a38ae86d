"""Markdown and JUnit, read back by real parsers, and where reports are written."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from onnx_amp.cli.output import finish
from onnx_amp.options.declared import JsonOption
from onnx_amp.reports.junit import to_junit
from onnx_amp.reports.markdown import to_markdown
from onnx_amp.reports.report import Report, Stop
from onnx_amp.reports.write import append_job_summary
from onnx_amp.text import visible
from tests.reports.examples import HOSTILE, full_report


def parsed(report):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(to_markdown(report))
    return [part for token in tokens for part in token.children or [token]]


@pytest.mark.parametrize("name", [HOSTILE, "- item", "1. item", "> quote", "_a_ ~~b~~ c_d", "```", "    code"])
def test_a_name_changes_nothing_in_markdown_but_its_text(name):
    tokens, plain = parsed(full_report(name, drift=0.5)), parsed(full_report(drift=0.5))
    assert [token.type for token in tokens] == [token.type for token in plain]
    assert tokens[1].content == visible(name).strip()


def test_markdown_leads_with_the_verdict_then_the_checks():
    paragraphs = to_markdown(full_report(drift=0.5)).split("\n\n")
    assert "**Failed.**" in paragraphs[1]
    assert paragraphs[2] == "### Checks"


def test_junit_has_a_case_for_each_check():
    suite = ElementTree.fromstring(to_junit(full_report(HOSTILE, drift=0.5))).find("testsuite")
    assert [case[0].tag for case in suite] == ["failure", "skipped"]
    assert [suite.get(total) for total in ("tests", "failures", "skipped", "errors")] == ["2", "1", "1", "0"]
    assert visible(HOSTILE) in suite[0].get("name")


def test_a_blocked_run_is_an_error_in_junit():
    report = full_report()
    report.stop = Stop(message="There is no GPU.", exit_status=3)
    root = ElementTree.fromstring(to_junit(report))
    assert root.get("errors") == "1"
    assert root.find(".//error").get("message") == "There is no GPU."


def test_the_job_summary_is_appended_to(tmp_path, monkeypatch):
    (summary := tmp_path / "summary.md").write_text("earlier step\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    append_job_summary(full_report())
    assert summary.read_text(encoding="utf-8").startswith("earlier step\n## net")


def test_a_job_summary_that_cannot_be_written_only_warns(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path))
    append_job_summary(full_report())
    assert "cannot append" in capsys.readouterr().err


def test_a_document_on_standard_output_stands_alone(capsys):
    finish(full_report(), JsonOption(json="-"))
    assert Report.model_validate_json(capsys.readouterr().out) == full_report()
