"""Checks the files that users write or keep against their pydantic models."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from onnx_amp.errors import InputError, near_names
from onnx_amp.files import StrPath, read_text

Document = TypeVar("Document", bound=BaseModel)
_MISTAKES_SHOWN = 3


def read_json(path: StrPath) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def parse_document(kind: type[Document], content: Any, origin: StrPath) -> Document:
    """Validate `content`; a mistake names the file and the key. `kind` has a `version` field."""
    newest = kind.model_fields["version"].default
    version = content.get("version") if isinstance(content, Mapping) else None
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{origin} has format version {version}, and this release reads up to {newest}. Upgrade onnx_amp."
        )
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        # A misspelt key is the cause of the "missing" error that it brings with it, so it goes first.
        mistakes = sorted(error.errors(), key=lambda mistake: mistake["type"] != "extra_forbidden")
        described = " ".join(_describe(kind, mistake) for mistake in mistakes[:_MISTAKES_SHOWN])
        raise InputError(f"{origin}: {described}") from error


def _describe(kind: type[BaseModel], mistake: Mapping[str, Any]) -> str:
    key = ".".join(map(str, mistake["loc"]))
    if mistake["type"] == "extra_forbidden":
        schema = kind.model_json_schema()
        tables = [schema, *schema.get("$defs", {}).values()]
        known = {name for table in tables for name in table.get("properties", {})}
        return f"unknown key '{key}'.{near_names(str(mistake['loc'][-1]), known)}"
    message = mistake["msg"].removeprefix("Value error, ").rstrip(".")
    return f"key '{key}': {message}." if key else f"{message}."
