"""Finds and fetches a model's files, on the Hugging Face hub or in a folder. Nothing here imports torch."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx_amp.errors import InputError, UnavailableError, import_extra
from onnx_amp.exporters.quiet import describe_error, step
from onnx_amp.files import sha256
from onnx_amp.options.documents import read_json

_SETTINGS = ["*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja"]
# These settings describe the model, its tokenizer and its processor, and not its training or its shards.
_COMPANIONS = [
    *("config.json", "generation_config.json", "*processor_config.json", "normalizer.json", "chat_template.*"),
    *("tokenizer*.json", "*_tokens*.json", "*vocab*.json", "vocab.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken"),
]
_CODE = "*.py"
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]  # Only the first kind that exists is fetched.
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*"]
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".npz")
# No loader reads these, and they are large or change often: a trainer's state, logs, and what we write ourselves.
_NEVER_LOADED = [
    *("optimizer.*", "events.out.*", "*.log", "*.md", "*.html", "*.xml"),
    *("*.onnx", "*.onnx.data", "*.onnx_data", "*.engine"),
]


@dataclass(eq=False)
class HubFiles:
    location: str | Path
    """A repository's id, or the Path of a folder."""
    revision: str | None = None
    with_code: bool = False
    """Whether the user trusts the repository's Python code, which is then fetched and run."""

    @cached_property
    def folder(self) -> Path:
        """Returns the local folder. A repository's settings are downloaded into it, but not yet its weights."""
        if isinstance(self.location, Path):
            return self.location
        return self._download("settings", [*_SETTINGS, _CODE] if self.with_code else _SETTINGS, self.revision)

    @property
    def commit(self) -> str | None:
        """Returns the repository's commit, or None for a folder of the user's."""
        return None if isinstance(self.location, Path) else self.folder.name

    def fetch_weights(self) -> list[Path]:
        for pattern in _WEIGHTS:
            if self.commit and not self._has_unsharded(pattern):
                self._download("weights", [pattern], self.commit)
            if files := sorted(self.folder.glob(pattern)):
                return files
        raise InputError(
            f"{self.location} has no weights: neither model.safetensors nor pytorch_model.bin. "
            "Name a repository or a folder that holds one of them."
        )

    def settings(self, name: str) -> Any:
        """Returns a JSON file's content, or None when there is no such file."""
        return read_json(self.folder / name) if (self.folder / name).is_file() else None

    def companions(self) -> list[Path]:
        """Returns the files that must lie beside a generator's graphs. Its settings may name the repository's code."""
        code = self.folder.glob(_CODE) if self.with_code else []
        return sorted(path for path in (*filter(is_companion, self.folder.iterdir()), *code) if path.is_file())

    def fingerprint(self, *, weights: bool) -> str:
        """Returns a text that changes whenever the files do. Weights count only with `weights`.

        A loader may pick any file of a folder, under a name that its version decides, so all of them count.
        """
        if self.commit:
            return f"{self.location}@{self.commit}"
        found = [*self.folder.glob("[!.]*"), *self.folder.glob("additional_chat_templates/*")]
        found = [path for path in found if not any(map(path.match, _NEVER_LOADED))]
        others = [path for path in found if weights or path.suffix not in _WEIGHT_SUFFIXES]
        return files_fingerprint([*self.local_files(weights=weights), *others], self.folder)

    def local_files(self, *, weights: bool) -> list[Path]:
        """Returns the files that are known to be read from a folder of the user's. A repository has none."""
        if not isinstance(self.location, Path):
            return []
        patterns = [*_SETTINGS, _CODE, "*/config.json", *(_WEIGHTS if weights else [])]
        found = [path for pattern in patterns for path in self.folder.glob(pattern)]
        return [*found, *(filter(Path.is_file, self._named_files()) if weights else ())]

    def _named_files(self) -> list[Path]:
        """Returns the shards, weights and pooling settings that the settings name, which may lie in any subfolder."""
        names: list[str] = []
        with suppress(InputError, AttributeError, KeyError, TypeError):  # Loading the model reports a damaged file.
            for index in self.folder.glob("*.index.json"):
                names += read_json(index)["weight_map"].values()
        with suppress(InputError, KeyError, TypeError):
            names.append(self.settings("config.json")["transformers_weights"])
        with suppress(InputError, KeyError, TypeError):
            names += [f"{module['path'] or '.'}/config.json" for module in self.settings("modules.json")]
        return [self.folder / str(name) for name in names]

    def _has_unsharded(self, pattern: str) -> bool:
        """Returns whether the weights are here as one file. An interrupted download may have left out some shards."""
        return (self.folder / pattern.replace("*", "")).is_file()

    def _download(self, what: str, patterns: list[str], revision: str | None) -> Path:
        hub = import_extra("huggingface_hub", "export")
        errors = import_extra("huggingface_hub.errors", "export")
        name = f"'{self.location}'"
        try:
            with step(f"Fetching the {what} of {self.location}"):
                return Path(
                    hub.snapshot_download(
                        self.location,
                        revision=revision,
                        allow_patterns=patterns,
                        ignore_patterns=_OTHER_FORMATS,
                    )
                )
        except errors.HFValidationError as error:
            raise InputError(f"{name} is not a folder, nor a repository such as 'owner/name'.") from error
        except errors.RevisionNotFoundError as error:
            raise InputError(
                f"{name} has no revision '{revision}'. "
                "Give --revision one of its branches, tags or commits, or leave it out."
            ) from error
        except OSError as error:
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if response is not None and response.status_code in (401, 403, 404):
                raise InputError(
                    f"The hub has no model {name} that you may read (HTTP {response.status_code}). "
                    "Check the name; for a private or gated model, set HF_TOKEN."
                ) from error
            raise UnavailableError(f"Cannot fetch {name} from the hub: {describe_error(error)}") from error


def is_companion(path: Path) -> bool:
    """Returns whether the file is one of the settings that travel with a model's graphs."""
    return any(path.match(pattern) for pattern in _COMPANIONS)


def files_fingerprint(paths: Iterable[Path], root: Path | None = None) -> str:
    """Hashes the files' content and names. Names are relative to `root`, or without one are the bare file names."""
    names = {path: os.path.relpath(path, root or path.parent) for path in sorted(set(paths)) if path.is_file()}
    return hashlib.sha256(repr([(name, sha256(path)) for path, name in names.items()]).encode()).hexdigest()
