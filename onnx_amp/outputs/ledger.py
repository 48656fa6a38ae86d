"""Keeps a hidden record of the files that a command left in a folder, to tell them from the user's."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath
from typing import Self

from onnx_amp.files import sha256, writing

# One folder can hold a model's graphs and its engines, so each kind of output has a ledger of its own.
RUN_LEDGER = ".onnx_amp.json"
GRAPHS_LEDGER = ".onnx_amp.graphs.json"
ENGINES_LEDGER = ".onnx_amp.engines.json"


@dataclass
class Ledger:
    files: dict[str, str | None] = field(default_factory=dict)
    """This holds each file's SHA-256, by its path in the folder. None means that the file may have been edited."""
    passed: bool | None = None
    """This says whether the run ended with status 0, and is None where that was not recorded."""
    origins: list[str] = field(default_factory=list)
    """These are the recipe and the source that the run was given."""
    unchecked: bool = False
    """The run measured no accuracy."""

    @classmethod
    def of(cls, folder: Path, files: Iterable[Path]) -> Self:
        return cls({path.relative_to(folder).as_posix(): sha256(path) for path in files})

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Returns None for a ledger that is missing or damaged."""
        try:
            content = json.loads(path.read_bytes())
            files = {name: digest for name, digest in content["files"].items() if stays_inside(name)}
            origins = list(map(str, content.get("origins", [])))
            return cls(files, content.get("passed"), origins, bool(content.get("unchecked")))
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def write(self, path: Path) -> None:
        with writing(path):
            path.write_text(json.dumps({"version": 1, **asdict(self)}, indent=2) + "\n", encoding="ascii")

    def present(self, folder: Path) -> list[Path]:
        """Returns the listed files that are still in the folder."""
        return [folder / name for name in self.files if os.path.isfile(folder / name)]

    def is_intact(self, folder: Path, path: Path) -> bool:
        """Returns whether the file is as the command left it."""
        digest = self.files.get(path.relative_to(folder).as_posix())
        return digest is not None and digest == sha256(path)


def recorded_files(folder: Path, ledger_name: str) -> list[Path]:
    """Returns the files of an earlier command that are still in the folder."""
    return (Ledger.read(folder / ledger_name) or Ledger()).present(folder)


def stays_inside(name: str) -> bool:
    """Returns whether a recorded name stays inside its folder. A record may come with a downloaded folder."""
    path = PurePath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts
