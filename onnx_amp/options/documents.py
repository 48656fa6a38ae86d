"""Checks the files that users write or keep against their pydantic models."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.json_schema import GenerateJsonSchema

from onnx_amp.errors import InputError, near_names
from onnx_amp.files import StrPath, read_text
from onnx_amp.options.tables import OptionError, Options

Document = TypeVar("Document", bound=BaseModel)
Declared = TypeVar("Declared", bound=Options)
_MISTAKES_SHOWN = 3


class UserModel(BaseModel):
    """Checks a document that users write by hand. A misspelt key is refused, as is `true` for a number."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_true_as_one(cls, value: Any, info: ValidationInfo) -> Any:
        wanted = cls.model_fields[info.field_name or ""].annotation
        entries = value if isinstance(value, list) else [value]
        if any(isinstance(entry, bool) for entry in entries) and bool not in (wanted, *get_args(wanted)):
            raise ValueError("it cannot be true or false")
        return value


class _KeysOnly(GenerateJsonSchema):
    """Generates a schema only for its keys, so a default that JSON cannot hold does not matter."""

    ignored_warning_kinds = {"non-serializable-default"}


def read_options(kind: type[Declared], table: Any) -> Declared:
    """Returns the options in a file's table."""
    if not isinstance(table, Mapping):
        raise ValueError("it must be a table")
    values = dict(table)
    declared = kind.declared()
    for name, value in table.items():
        if name in declared and declared[name].type.flag_type is float and isinstance(value, str):
            with suppress(ValueError):  # The text may be a number in quotes.
                values[name] = float(value)
    return kind(**values)


def reads_options(kind: type[Options]) -> PlainValidator:
    """Annotates, together with `WRITES_OPTIONS`, a field that holds a table of declared options."""
    return PlainValidator(lambda table: read_options(kind, table))


WRITES_OPTIONS = PlainSerializer(lambda options: options.given)


def read_json(path: StrPath) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def parse_document(kind: type[Document], content: Any, origin: StrPath) -> Document:
    """Validates `content`, and names the file and the key of a mistake. `kind` has a `version` field."""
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
    """Puts one of pydantic's errors in a sentence that names the key."""
    if isinstance(error := mistake.get("ctx", {}).get("error"), OptionError):
        return error.in_table(*mistake["loc"])
    key = ".".join(map(str, mistake["loc"]))
    if mistake["type"] == "extra_forbidden":
        schema = kind.model_json_schema(schema_generator=_KeysOnly)
        tables = [schema, *schema.get("$defs", {}).values()]
        known = {name for table in tables for name in table.get("properties", {})}
        return f"unknown key '{key}'.{near_names(str(mistake['loc'][-1]), known)}"
    message = mistake["msg"].removeprefix("Value error, ").rstrip(".")
    return f"key '{key}': {message}." if key else f"{message}."
