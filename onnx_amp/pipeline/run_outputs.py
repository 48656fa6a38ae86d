"""Manages a run's folder, which may hold the user's files too.

A run first takes the last run's outputs away, and keeps them if that run passed. The stages then write to a staging
folder, and at the end all that they finished is published together with the reports.
"""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from onnx_amp.checks import Status
from onnx_amp.errors import CRASH_STATUS, InputError, OnnxAmpError
from onnx_amp.files import STANDARD_OUTPUT, StrPath, copy_file, same_file, signals_deferred
from onnx_amp.graph.layout import files_in
from onnx_amp.operations.guard import inputs_among
from onnx_amp.options.declared import RunOptions
from onnx_amp.outputs.ledger import RUN_LEDGER, Ledger, recorded_files
from onnx_amp.outputs.publish import Publication
from onnx_amp.outputs.staging import as_published
from onnx_amp.pipeline.origin import ModelIdentity
from onnx_amp.pipeline.out_folder import LAST_GOOD, OutFolder
from onnx_amp.pipeline.ownership import files_of_entry, joint_digest, last_run_ledger
from onnx_amp.pipeline.package import MANIFEST
from onnx_amp.reports import write
from onnx_amp.reports.earlier import remove_earlier_reports
from onnx_amp.reports.quoted import quoted_passages
from onnx_amp.reports.report import FileEntry, Report, Stop, Verdict
from onnx_amp.reports.write import Destinations, Format
from onnx_amp.text import some

_EARLIER_RUN_KEPT = "An earlier run's outputs are kept in {}, since it had a package or a verdict that this run lacks."


class RunOutputs:
    """Manages the folder of one run, from the moment that it is locked."""

    def __init__(self, publication: Publication, folder: OutFolder, origin: ModelIdentity, asked: Destinations) -> None:
        self.folder, self.origin = folder, origin
        self.named_reports = [folder.report(kind) for kind, path in asked if same_file(path, folder.report(kind))]
        """The user asked for these usual reports by name, so they may replace any file."""
        staged, self._staging = publication.within(folder.path)
        self.staged = replace(folder, path=staged)
        self._publication = publication
        self._ledger = last_run_ledger(folder)
        self._earlier_reports: Destinations = []
        """The last run had its reports in these places."""
        self._warnings: list[str] = []

    @classmethod
    @contextmanager
    def opened(
        cls, origin: ModelIdentity, out: StrPath | None, files: RunOptions, reads: Sequence[Path]
    ) -> Iterator[Self]:
        """Locks the run's folder for the block, and removes every earlier verdict from where the run will write."""
        asked = write.files_among(write.destinations(files))

        def remove_earlier(paths: list[Path]) -> None:
            remove_earlier_reports(paths, inputs=inputs_among(paths, files, reads))

        while True:
            folder = OutFolder.of(origin.default_folder() if out is None else Path(out), origin.recipe)
            remove_earlier([path for _, path in asked if not same_file(path.parent, folder.path)])
            with Publication() as publication:
                try:
                    outputs = cls(publication, folder, origin, asked)
                    if out is None and origin.default_folder() != folder.path:
                        continue  # Another model took the folder while this run waited for it.
                    with signals_deferred():
                        outputs._retire_last_run(inputs_among(outputs.earlier_files(), files, reads))
                        remove_earlier([path for _, path in asked])
                except InputError:  # On a full disk nothing can be moved, but a report can still be removed.
                    owned = [path for path in last_run_ledger(folder).present(folder.path) if path in folder.reports]
                    remove_earlier([*owned, *(path for _, path in asked)])
                    raise
                if out is None and folder.path != origin.usual_folder:
                    outputs._warnings.append(
                        f"{origin.usual_folder} holds another model's outputs, so this run wrote to {folder.path}."
                    )
                yield outputs
                return

    def earlier_files(self) -> list[Path]:
        """Returns the files of earlier runs, which this run may remove."""
        return [*self._ledger.present(self.folder.path), *recorded_files(self.folder.last_good, RUN_LEDGER)]

    def refuse_to_overwrite(self, outputs: Iterable[Path]) -> None:
        """Refuses to replace a file of the user's. Any file in a folder of graphs would become part of the model."""
        replaceable = {*self._ledger.present(self.folder.path), *self.named_reports}
        present: list[Path] = []
        for output in outputs:
            if not output.is_dir():
                present.append(output)
            elif output in self.folder.model_folders:
                present += files_in(output)
            else:
                present += output.rglob("*")
        if foreign := [str(path) for path in present if os.path.lexists(path) and path not in replaceable]:
            raise InputError(
                f"This run would overwrite {some(foreign)}, which no earlier run wrote. "
                "Move what is yours, or choose another --out."
            )

    def publish_result(self, report: Report, wanted: Destinations, save_plan: Path | None) -> None:
        """Publishes the reports with the files that the verdict allows. If that fails, the reports say why."""
        try:
            self._drop_unapproved(report)
            self.refuse_to_overwrite(
                self.folder.path / path.relative_to(self.staged.path) for path in self._staged_files()
            )
            self.publish(report, wanted, save_plan)
        except InputError as error:
            self.publish_error(report, error, wanted)
            raise
        if self._supersedes_last_good(self._ledger_for(report, self._ledger)):
            with suppress(InputError):  # The run has passed all the same, and the next one tries again.
                self._drop_last_good()
        write.send_to_streams(report, wanted)
        write.append_job_summary(report)

    def publish_error(self, report: Report, error: BaseException, asked: Destinations) -> None:
        """Puts the error in as many reports as can be written.

        It writes only the reports that were asked for or that the last run had, so a mistyped name makes no folder.
        """
        report.stop = stop_for(error).model_copy(update={"quoted": []})  # Such an error quotes no sample.
        self.add_last_good_note(error)
        wanted = merged_destinations(self._earlier_reports, asked)
        if not self._publish_reports_alone(report, wanted):
            for destination in wanted:
                self._publish_reports_alone(report, [destination])
        with suppress(InputError):
            write.send_to_streams(report, wanted)
        write.append_job_summary(report)

    def _publish_reports_alone(self, report: Report, wanted: Destinations) -> bool:
        """Drops all that is staged, and publishes these reports. Returns whether they could be written."""
        try:
            self._publication.discard()
            report.files = {}
            self.publish(report, wanted)
        except InputError:  # The user is told of the run's own error, which came first.
            return False
        return True

    def publish(self, report: Report, wanted: Destinations, save_plan: Path | None = None) -> None:
        """Commits the staged files, the reports, and the ledger that lists them."""
        staged = self.staged.path
        ledger = Ledger.of(staged, self._staged_files())
        for entry in report.files.values():  # Digests tell the run's files from the user's if the ledger is lost.
            entry.sha256 = joint_digest(ledger, staged, files_of_entry(Path(entry.path)))
        if save_plan and report.plan:
            if report.passed or not os.path.isfile(save_plan):
                report.plan.save(self._publication.file(save_plan))
            else:
                report.warnings.append(f"{save_plan} is from an earlier run, and was left as it was.")
        for kind, path in reversed(wanted):  # Of two files in one format, the usual one is listed.
            if path != STANDARD_OUTPUT:
                report.files["report" if kind is Format.JSON else kind.value] = FileEntry(path=str(path))
        if not self._supersedes_last_good(self._ledger_for(report, ledger)) and (note := self._last_good_note()):
            report.files["last_good"] = FileEntry(path=str(self.folder.last_good))
            report.warnings.append(_EARLIER_RUN_KEPT.format(self.folder.last_good) if report.passed else note)
        report.warnings = list(dict.fromkeys([*self._warnings, *report.warnings]))
        self._mark_packages(ledger)
        written = write.stage_files(report, wanted, self._publication)
        ledger.files |= Ledger.of(staged, (path for path in written if path in self.staged.reports)).files
        if ledger.files:
            self._stage_ledger(self._ledger_for(report, ledger))
        self._publication.commit()
        self._ledger.files |= ledger.files

    def add_last_good_note(self, error: BaseException) -> None:
        """Adds a note on where the last good outputs are, since a caller that gets an error gets no report."""
        if (note := self._last_good_note()) and note not in getattr(error, "__notes__", []):
            error.add_note(note)

    def _ledger_for(self, report: Report, staged: Ledger) -> Ledger:
        """Returns the ledger that the folder will have once the staged files are published."""
        return Ledger(self._ledger.files | staged.files, report.passed, unchecked=report.verdict is Verdict.UNCHECKED)

    def _supersedes_last_good(self, run: Ledger) -> bool:
        """Returns whether a run takes the place of the kept one.

        It must have passed, and must have a verdict and a package if the kept run has them.
        """
        kept = Ledger.read(self.folder.last_good / RUN_LEDGER) or Ledger(unchecked=True)
        prefix = f"{self.folder.package.name}/"
        has_package, had_package = (any(name.startswith(prefix) for name in each.files) for each in (run, kept))
        return bool(run.passed) and (kept.unchecked or not run.unchecked) and (has_package or not had_package)

    def _last_good_note(self) -> str | None:
        if self._ledger.passed or not recorded_files(self.folder.last_good, RUN_LEDGER):
            return None
        return f"The outputs of the last run that passed are kept in {self.folder.last_good}."

    def _retire_last_run(self, inputs: set[Path]) -> None:
        """Takes the last run's outputs out of sight. If this run reads one of them, only the other reports go."""
        folder, ledger = self.folder, self._ledger
        leaving = ledger.present(folder.path)
        if inputs:
            leaving = [path for path in leaving if path in folder.reports and path not in inputs]
        if not leaving:
            self._ledger = ledger if inputs else Ledger(origins=ledger.origins)
            return
        reads_last_good = any(path.is_relative_to(folder.last_good) for path in inputs)
        is_kept = self._supersedes_last_good(ledger) and not reads_last_good
        if is_kept:
            # What an earlier refusal moved there from this same run stays.
            moved = {name: digest for name, digest in ledger.files.items() if not os.path.lexists(folder.path / name)}
            self._drop_last_good(spared=moved.items())
            ledger.write(self.staged.last_good / RUN_LEDGER)
        for path in leaving:
            name = path.relative_to(folder.path).as_posix()
            if ledger.is_intact(folder.path, path):
                self._staging.withdraw([name], into=LAST_GOOD if is_kept else None)
            else:
                self._set_aside(path)
                if is_kept:  # The package would not be whole without it.
                    copy_file(path, self.staged.last_good / name)
        self._mark_packages(ledger)
        for path in reversed(folder.reports):
            self._publication.mark_verdict(self._staging, path.name)
        if not inputs:
            self._stage_ledger(Ledger(passed=False))
        self._publication.commit()
        if not inputs:
            self._earlier_reports = [
                (kind, folder.report(kind)) for kind in Format if folder.report(kind).name in ledger.files
            ]
            self._ledger = Ledger(origins=ledger.origins)

    def _drop_last_good(self, spared: Collection[tuple[str, str | None]] = ()) -> None:
        """Removes the kept outputs, except those whose name and digest are among the `spared`."""
        if kept := Ledger.read(self.folder.last_good / RUN_LEDGER):
            names = [name for name, digest in kept.files.items() if (name, digest) not in spared]
            self._staging.withdraw(f"{LAST_GOOD}/{name}" for name in [*names, RUN_LEDGER])
            self._publication.commit()

    def _set_aside(self, path: Path) -> None:
        """Renames an output that the user has edited, and warns of that.

        A file is moved out of a folder of graphs, or it would become part of the next model.
        """
        in_model = path.parent in self.folder.model_folders
        aside = Path(f"{path.parent}.edited", path.name) if in_model else Path(f"{path}.edited")
        names = (Path(f"{aside}{count or ''}") for count in itertools.count())
        kept = next(name for name in names if not os.path.lexists(name))
        self._staging.set_aside(*(str(each.relative_to(self.folder.path)) for each in (path, kept)))
        self._warnings.append(
            f"{path} was edited after the last run, so it was kept as {kept if in_model else kept.name}."
        )

    def _drop_unapproved(self, report: Report) -> None:
        """Removes the staged files that a run which did not pass may not publish.

        A stage lists its files when it has finished, so those of a stage that was cut short are dropped too.
        """
        if report.passed:
            return
        failed = report.checks_that(Status.FAILED)
        roles = {"source", "plan"} if failed else report.files.keys() - {"package"}
        report.files = {role: entry for role, entry in report.files.items() if role in roles}
        approved = {file for entry in report.files.values() for file in files_of_entry(Path(entry.path))}
        for path in sorted(self.staged.path.rglob("*"), reverse=True):
            if not path.is_dir() and path not in approved:
                path.unlink()
            elif path.is_dir() and not any(path.iterdir()):
                path.rmdir()

    def _staged_files(self) -> list[Path]:
        return files_of_entry(self.staged.path)

    def _mark_packages(self, ledger: Ledger) -> None:
        """Marks each package's manifest as a verdict, so that it leaves first and arrives last."""
        for name in ledger.files:
            if name.endswith(f"/{MANIFEST}"):
                self._publication.mark_verdict(self._staging, name)

    def _stage_ledger(self, ledger: Ledger) -> None:
        ledger.origins = self.origin.places or self._ledger.origins
        ledger.write(self.staged.ledger)


def merged_destinations(usual: Destinations, asked: Destinations) -> Destinations:
    """Returns both lists, with each file once."""
    return usual + [(kind, path) for kind, path in asked if not any(same_file(path, other) for _, other in usual)]


def stop_for(error: BaseException) -> Stop:
    """Returns the report's account of the error that ended a run."""
    if isinstance(error, OnnxAmpError):
        message = as_published(str(error))
        return Stop(message=message, exit_status=error.exit_status, quoted=quoted_passages(message, error))
    if not isinstance(error, Exception):
        return Stop(message="The run was interrupted.", exit_status=CRASH_STATUS)
    said = repr(error).removeprefix(type(error).__name__)
    return Stop(message=f"onnx_amp crashed: {error!r}", exit_status=CRASH_STATUS, quoted=[said[1:-1]])
