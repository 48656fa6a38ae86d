"""Turns what a stage depends on into the name of its cache entry."""

import hashlib
import json
import os
import uuid
from functools import cache
from pathlib import Path

from pydantic import BaseModel

import onnx_amp
from onnx_amp.errors import installed_versions
from onnx_amp.exporters.hub_files import files_fingerprint
from onnx_amp.files import sha256
from onnx_amp.pipeline.out_folder import files_of_model
from onnx_amp.runtimes.tensorrt.manifest import source_hash
from onnx_amp.samples.sample import Samples

_LIBRARIES = (
    *("onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu"),
    *("numpy", "ml_dtypes", "polygraphy", "onnxconverter-common"),
)
_PREPROCESSING = "transformers", "tokenizers", "sentencepiece", "pillow", "scipy", "charset-normalizer"
_PRESENTATION = "cli", "reports"


@cache
def library_versions() -> dict[str, str]:
    return {"onnx_amp": onnx_amp.__version__, **installed_versions(_LIBRARIES)}


def cache_key(stage: str, *parts: object) -> str:
    """Returns the name of a stage's entry. The `parts` are JSON values, and a path stands for its file's content."""
    content = json.dumps([library_versions(), _own_code_digest(), parts], sort_keys=True, default=_as_json)
    return f"{stage}-{hashlib.sha256(content.encode()).hexdigest()[:32]}"


def model_digest(model: Path) -> str:
    """Returns a hash of a model's files. In a folder their names count too."""
    files = files_of_model(model)
    return files_fingerprint(files, model) if model.is_dir() else source_hash(files)


def samples_key(samples: Samples) -> list[object]:
    """Returns all that decides what the model is fed. Images and texts are known by their files, not their arrays."""
    libraries = installed_versions(_PREPROCESSING) if samples.identity else None
    # Each array that was split into batches may yet be fed whole.
    unsplit = len(samples.tentative_batches.unsplit) if samples.tentative_batches else None
    return [samples.fingerprint(), samples.weak, unsplit, libraries]


def sample_names(samples: Samples) -> list[str]:
    """Returns what a report may call the samples. The identity of images and texts holds their own names already."""
    names = [samples.description, *(() if samples.identity else (sample.name for sample in samples))]
    return [name.replace(f"{Path.cwd()}{os.sep}", "") for name in names]  # The project may have moved.


def _as_json(value: object) -> object:
    """Returns what stands in a key for a value that JSON cannot hold."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if not isinstance(value, os.PathLike):
        return repr(value)
    # A pipe cannot be read twice, so nothing made from one may be found again. The stage reports a missing file.
    return sha256(value) if Path(value).is_file() else uuid.uuid4().hex


@cache
def _own_code_digest() -> str:
    """Returns a hash of onnx_amp's source, since an install from a checkout changes while its version does not."""
    root = Path(onnx_amp.__file__).parent
    sources = (path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in _PRESENTATION)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
