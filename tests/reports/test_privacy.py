import numpy as np

from onnx_amp.metrics.result import StepDrift
from onnx_amp.reports.privacy import hide_samples
from onnx_amp.reports.report import Report, StageRun, Stop
from onnx_amp.reports.write import Format, append_job_summary, render
from tests.metrics.comparing import compare
from tests.metrics.tasks.test_transcription import heard, logits
from tests.reports.examples import validation


def pages(report):
    return "".join(render(report, kind) for kind in Format)


def report_of(found):
    return Report(command="run", model="m", validation=found, prediction=found, baseline=found, checks=found.checks)


def generation():
    found = heard(logits(["my secret is cat"]), logits(["my secret is bat"]))
    found.steps = [StepDrift(step=1, drift=0.1)]
    return report_of(found)


def test_words_leave_every_format_and_the_figures_stay():
    report = generation()
    hidden = hide_samples(report.model_copy())
    assert "secret" in pages(report)
    assert "secret" not in pages(hidden)
    assert (hidden.checks, hidden.validation.task.metrics) == (report.checks, report.validation.task.metrics)


def test_a_check_does_not_quote_a_string_output():
    reference = np.array([["Ann's secret"] * 40 + ["other"] * 4000])
    report = report_of(compare((reference, np.where(reference == "other", reference, "other"))))
    assert "secret" in pages(report)
    assert "secret" not in pages(hide_samples(report))


def test_an_error_keeps_names_and_loses_quotations():
    report = report_of(validation())
    report.stages = [StageRun(name="build", outcome="not run")]
    label = "Ann's secret"
    report.stop = Stop(message=f"The model's stage 'build': a.wav is {label!r} here and 'secret' there.", exit_status=2)
    assert hide_samples(report).stop.message == "The model's stage 'build': a.wav is [hidden] here and [hidden] there."


def test_the_job_summary_quotes_no_sample(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    append_job_summary(report := generation())
    assert "secret" in render(report, Format.MARKDOWN)
    assert "char-error" in (summary := (tmp_path / "summary").read_text(encoding="utf-8"))
    assert "secret" not in summary
