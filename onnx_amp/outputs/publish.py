"""Publishes a command's outputs all together, or not at all.

    with Publication() as publication:
        write_model(publication.file(output))
        write_plan(publication.file(plan))
        publication.commit()

A path that is staged already is handed back as it is. So a command can give a staged path to an operation that would
otherwise publish it, and commit the result together with its own reports. `staging.py` has the commit.
"""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Self

from onnx_amp.errors import InputError, OnnxAmpError
from onnx_amp.files import StrPath, is_stream, real_path, require_writable, unwound_when_cancelled, writing
from onnx_amp.outputs.commit import commit, recover
from onnx_amp.outputs.ledger import Ledger
from onnx_amp.outputs.staging import Staging, as_published, can_move, is_staged


@dataclass
class _Output:
    """Stands for a file or a folder that the command was asked to write."""

    staging: Staging
    name: str
    """This is the output's path from the staging folder's parent. It is "." if the staging folder is inside it."""
    staged: Path
    """The caller writes here. The path is spelt as the caller spelt the output, so `final_path` gives that back."""
    replaces: list[str] = field(default_factory=list)
    ledger_name: str | None = None

    @property
    def written(self) -> Path:
        """Returns the absolute form of `staged`."""
        return self.staging.new / self.name

    @property
    def final(self) -> Path:
        return self.staging.folder / self.name


class Publication:
    """Stages a command's outputs. Nothing visible changes until `commit`, and the rest is removed after the block."""

    def __init__(self) -> None:
        self._exits = ExitStack()
        self._stagings: dict[Path, Staging] = {}
        self._held: dict[Path, Staging] = {}
        """This holds the folders of `_stagings`, and those that were locked only to recover a commit."""
        self._files: list[_Output] = []
        self._folders: list[_Output] = []
        self._verdict_count = 0

    def __enter__(self) -> Self:
        self._exits.enter_context(unwound_when_cancelled())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._exits.close()
        if isinstance(error, OnnxAmpError):
            error.args = (as_published(str(error)),)

    def file(self, path: StrPath, *, replaces: Iterable[Path] = (), has_verdict: bool = False) -> Path:
        """Returns where to write the file. Its companions, such as `NAME.data`, are written beside that.

        If the file is written, the old companions in `replaces` go too. Files with a verdict arrive last, in the
        order of these calls.
        """
        path = Path(path)
        if is_staged(path) or is_stream(path):
            return path
        require_writable(path)
        output = self._in_a_folder(path) or self._beside(path)
        output.replaces = [str(Path(output.name).with_name(old.name)) for old in replaces]
        self._files.append(output)
        if has_verdict:
            self.mark_verdict(output.staging, output.name)
        return output.staged

    def folder(self, path: StrPath, ledger_name: str, *, replaces: Iterable[Path] = ()) -> Path:
        """Returns where to write the folder's files. Call it before `file` for any file that lies in the folder.

        If any is written, those in `replaces` go, and so do those that the last command's ledger lists.
        """
        path = Path(path)
        if is_staged(path):
            return path
        require_writable(path / ledger_name)
        output = self._beside(path) if path.name not in ("", "..") and can_move(path) else self._inside(path)
        output.replaces = [str(Path(output.name, old.relative_to(path))) for old in replaces]
        output.ledger_name = ledger_name
        self._folders.append(output)
        return output.staged

    def within(self, folder: Path) -> tuple[Path, Staging]:
        """Returns where to write the files of a folder whose caller decides for itself which old files go."""
        require_writable(folder / Staging.name_for("") / "lock")
        output = self._inside(folder)
        self._folders.append(output)
        return output.staged, output.staging

    def mark_verdict(self, staging: Staging, name: str) -> None:
        """Makes a file arrive after all ordinary files, and after each verdict that was marked before it."""
        self._verdict_count += 1
        staging.verdict_ranks[name] = self._verdict_count

    def require(self, paths: Iterable[Path]) -> None:
        """Raises InputError unless each staged path among them holds something that `commit` would publish."""
        for path in filter(is_staged, paths):
            if not (path.exists() and self._is_in_a_staging(path)):
                raise InputError(f"Nothing was published, since {path} is missing from the new outputs.")

    def _is_in_a_staging(self, path: Path) -> bool:
        return any(real_path(path).is_relative_to(staging.new) for staging in self._stagings.values())

    def commit(self) -> None:
        """Publishes all that is staged. It may be called again, for whatever is staged after it."""
        for output in *self._files, *self._folders:
            if not self._is_in_a_staging(output.staged):
                raise InputError(f"Cannot write {output.final}: the working folder changed to {Path.cwd()} meanwhile.")
        for output in self._files:
            if output.written.exists():
                output.staging.withdraw(output.replaces)
        for output in self._folders:
            if output.ledger_name:
                self._replace_earlier_files(output, output.ledger_name)
        commit(list(self._stagings.values()))
        self._files.clear()

    def discard(self) -> None:
        """Forgets all that was staged since the last commit."""
        for staging in self._stagings.values():
            staging.reset()
        self._files.clear()

    def _replace_earlier_files(self, output: _Output, ledger_name: str) -> None:
        """Records the folder's new files, and withdraws those of the last command that the user has not edited."""
        staged, final = output.written, output.final
        named_apart = {each.written for each in self._files}
        if files := [path for path in staged.rglob("*") if path.is_file() and path not in named_apart]:
            earlier = Ledger.read(final / ledger_name) or Ledger()
            left = [path for path in earlier.present(final) if not (staged / path.relative_to(final)).exists()]
            stale = [str(path.relative_to(output.staging.folder)) for path in left if earlier.is_intact(final, path)]
            output.staging.withdraw([*stale, *output.replaces])
            Ledger.of(staged, files).write(staged / ledger_name)

    def _in_a_folder(self, path: Path) -> _Output | None:
        """Returns the file's place in a folder that is being published, if it lies in one. It must travel with that."""
        real = real_path(path.parent) / path.name
        for folder in self._folders:
            if real.is_relative_to(folder.final):
                name = real.relative_to(folder.final)
                return _Output(folder.staging, str(folder.name / name), folder.staged / name)
        return None

    def _beside(self, path: Path) -> _Output:
        """Stages an output in a hidden folder next to it."""
        hidden = path.with_name(Staging.name_for(path.name))
        return _Output(self._open(hidden, path), path.name, hidden / "new" / path.name)

    def _inside(self, folder: Path) -> _Output:
        """Stages a folder's files in a hidden folder inside it."""
        hidden = folder / Staging.name_for("")
        return _Output(self._open(hidden, folder), ".", hidden / "new")

    def _open(self, hidden: Path, output: Path) -> Staging:
        """Returns the locked staging folder, after recovering any commit that was cut short there."""
        path = real_path(hidden.parent) / hidden.name
        if path not in self._stagings:
            try:
                self._exits.callback(_remove_if_empty, [each for each in path.parents if not os.path.lexists(each)])
                staging = self._hold(path, output)
                recover(staging, lambda peer: self._hold(peer, peer.parent))
            except OSError as error:
                raise InputError(f"Cannot write {output}: {error.strerror or error}.") from error
            self._stagings[path] = staging
        return self._stagings[path]

    def _hold(self, path: Path, output: Path) -> Staging:
        if path not in self._held:
            staging = Staging(path)
            self._exits.enter_context(staging.held(output))
            self._held[path] = staging
        return self._held[path]


def publish_text(path: StrPath, text: str) -> None:
    """Publishes a text file that stands alone, so that it appears whole or not at all."""
    with Publication() as publication:
        staged = publication.file(path)
        with writing(staged):
            staged.write_text(text, encoding="utf-8", errors="backslashreplace")
        publication.commit()


def _remove_if_empty(folders: Iterable[Path]) -> None:
    """Removes the folders in order, up to the first that is not empty, so a failed command leaves none behind."""
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
