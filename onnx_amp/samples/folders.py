"""Lists the files in a folder of samples, and says which were skipped."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from onnx_amp.files import real_path
from onnx_amp.text import counted, some

_LITTER = (".DS_Store", "__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", ".last-good")


@dataclass(frozen=True)
class SampleFolder:
    root: Path
    files: list[Path]
    """The visible files at any depth, in natural order: 2 comes before 10."""
    unread: list[Path]
    """The files and folders that are hidden or cannot be listed."""

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.suffix.casefold() in suffixes]

    @property
    def has_arrays(self) -> bool:
        return bool(self.with_suffix(".npz", ".npy"))

    def skipped_notes(self, used: Iterable[Path]) -> list[str]:
        """Returns notes on all that the folder holds besides the `used` files."""
        absolute = {file.absolute() for file in used}
        strays = [file for file in self.files if file.absolute() not in absolute]
        notes = []
        for paths, noun in (strays, "other file"), (self.unread, "hidden or unreadable name"):
            if names := sorted(path.relative_to(self.root).as_posix() for path in paths):
                notes.append(f"Skipped {counted(len(names), noun)} in {self.root}: {some(names)}.")
        return notes


def list_folder(root: Path) -> SampleFolder:
    """Lists all that lies under `root`. Linked folders are followed once, since data sets use them."""
    files, unread, seen = [], [], set()
    walk = os.walk(root, followlinks=True, onerror=lambda error: unread.append(Path(error.filename)))
    for folder, subfolders, names in walk:
        if (real := real_path(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        unread += [Path(folder, name) for name in (*subfolders, *names) if name[0] == "." and not _is_litter(name)]
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        files += [Path(folder, name) for name in filter(_is_visible, names)]
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
    return SampleFolder(root, files, unread)


def _is_litter(name: str) -> bool:
    """Returns whether an operating system or a tool left the file, so that the user never gave it."""
    return name.startswith(("._", ".git", ".onnx_amp")) or name in _LITTER


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and not _is_litter(name)
