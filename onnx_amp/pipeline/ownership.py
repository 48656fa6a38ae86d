"""Finds which files in a run's folder are the last run's: from the ledger, or from the report if that is lost."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from onnx_amp.errors import InputError
from onnx_amp.files import same_file
from onnx_amp.formats.plan import Plan
from onnx_amp.graph.layout import files_in
from onnx_amp.graph.save import with_data
from onnx_amp.options.choices import PrecisionName
from onnx_amp.options.documents import parse_document, read_json
from onnx_amp.outputs.ledger import Ledger, stays_inside
from onnx_amp.pipeline.out_folder import OutFolder
from onnx_amp.pipeline.package import MANIFEST, PackageManifest
from onnx_amp.reports.report import FileEntry, Report, Verdict
from onnx_amp.runtimes.tensorrt.manifest import manifest_path


def last_run_ledger(folder: OutFolder) -> Ledger:
    """Returns the last run's ledger, which lists no file if there was no run."""
    ledger = Ledger.read(folder.ledger) or _ledger_from_report(folder)
    if ledger.passed is None:  # The ledger was rebuilt from the report, or is of release 0.1.0.
        report = _report_in(folder) if folder.report().name in ledger.files else None
        ledger.passed = report.passed if report else any(name.endswith(f"/{MANIFEST}") for name in ledger.files)
        ledger.unchecked = report is not None and report.verdict is Verdict.UNCHECKED
    return ledger


def files_of_entry(path: Path) -> list[Path]:
    """Returns the files that a report's entry stands for: a folder's, or a file with its weights or its manifest."""
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    companions = [manifest_path(path)] if path.suffix == ".engine" else with_data(path)[1:]
    return list(filter(os.path.isfile, [path, *companions]))


def joint_digest(ledger: Ledger, folder: Path, files: Iterable[Path]) -> str:
    """Returns a lone file's own SHA-256, or for several files that of their digests in turn."""
    digests = [str(ledger.files[file.relative_to(folder).as_posix()]) for file in files]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def _report_in(folder: OutFolder) -> Report | None:
    with suppress(InputError):
        return Report.load(folder.report())
    return None


def _ledger_from_report(folder: OutFolder) -> Ledger:
    """Rebuilds the ledger from the folder's report, since a CI artifact loses its hidden files."""
    report = _report_in(folder)
    if report is None or report.command != "run":
        return Ledger()
    ledger = Ledger()
    any_is_intact = False
    known = [*OutFolder(folder.path).artifacts(*PrecisionName), *folder.model_folders]
    for role, entry in report.files.items():
        path = folder.path / Path(entry.path).name  # The folder may have been moved.
        if path not in known:
            continue
        if files := files_in(path) if path.is_dir() else files_of_entry(path):
            found = Ledger.of(folder.path, files)
            if entry.sha256:
                is_intact = joint_digest(found, folder.path, files) == entry.sha256
            else:
                is_intact = _fits_entry_without_digest(role, entry, report, files)
            ledger.files |= found.files if is_intact else dict.fromkeys(found.files)
            any_is_intact |= is_intact
    listed = {Path(entry.path).name: entry.path for entry in report.files.values()}
    if not (any_is_intact or same_file(listed.get(folder.report().name, ""), folder.report())):
        return Ledger()  # It is a copy of another folder's report.
    manifests = []
    for path in folder.package.glob(f"*/{MANIFEST}"):
        with suppress(InputError):
            digests = parse_document(PackageManifest, read_json(path), path).files
            prefix = path.parent.relative_to(folder.path).as_posix()
            ledger.files |= {f"{prefix}/{name}": digest for name, digest in digests.items() if stays_inside(name)}
            manifests.append(path)
    reports = (path for path in folder.reports if path.name in listed and os.path.isfile(path))
    ledger.files |= Ledger.of(folder.path, chain(reports, manifests)).files
    return ledger


def _fits_entry_without_digest(role: str, entry: FileEntry, report: Report, files: list[Path]) -> bool:
    """Returns whether these are the files that a report of release 0.1.0 lists.

    Such a report has no digests. It holds the whole plan, and the other files' sizes. This is no migration, since it
    reads the files beside the report.
    """
    counted = [file for file in files if role != "engine" or file.suffix != ".json"]
    if sum(file.stat().st_size for file in counted) != entry.size:
        return False
    try:
        return role != "plan" or Plan.load(files[0]) == report.plan
    except InputError:
        return False
