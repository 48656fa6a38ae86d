"""Generates the JSON Schema of report.json. `python -m onnx_amp.reports.schema` prints it."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from onnx_amp.reports.report import Report


class _Generator(GenerateJsonSchema):
    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        """Allows a float to be a string too, since that is how reports spell infinity and NaN."""
        return {"type": ["number", "string"], "pattern": "^(-?Infinity|NaN)$"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title would only repeat the key.


def report_schema() -> dict[str, Any]:
    schema = Report.model_json_schema(mode="serialization", schema_generator=_Generator)
    return {"$schema": _Generator.schema_dialect, **schema}


if __name__ == "__main__":
    print(json.dumps(report_schema(), indent=1))
