"""The parts of a report that `convert`, `validate` and `diagnose` share."""

import warnings
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_amp.checks import Check, Status
from onnx_amp.errors import InputError, OnnxAmpWarning
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.prepare import Prepared
from onnx_amp.graph.summary import Summary
from onnx_amp.reports.report import FileEntry, Report


def file_entries(**roles: tuple[ModelSource, Prepared]) -> dict[str, FileEntry]:
    """An entry for each model that is a file."""
    return {
        role: FileEntry(
            path=str(source), size=sum(path.stat().st_size for path in {Path(source), *prepared.data_files})
        )
        for role, (source, prepared) in roles.items()
        if not isinstance(source, onnx.ModelProto | ir.Model)
    }


def require_share(min_share: float | None) -> None:
    if min_share is not None and not 0 <= min_share <= 1:
        raise InputError(f"--min-share is a fraction from 0 to 1, such as 0.9, not {min_share:g}.")


def share_check(summary: Summary, min_share: float) -> Check:
    """A model that is FP32 by mistake is accurate, so no other check would catch it."""
    return Check(
        name="16-bit share",
        status=Status.PASSED if summary.mac_share >= min_share else Status.FAILED,
        detail=f"{summary.mac_share:.1%} of multiply-accumulates are 16-bit, against at least {min_share:.1%}",
        value=summary.mac_share,
        limit=min_share,
    )


def announce(report: Report) -> None:
    """Python callers may never read the report, and must still hear its warnings."""
    for message in report.warnings:
        warnings.warn(message, OnnxAmpWarning, stacklevel=3)
