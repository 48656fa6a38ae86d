"""What a model's metadata says: as our exporter writes it, and as Ultralytics and PaddleOCR do."""

import ast
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Self

import onnx_ir as ir

MODULE_KEY, CLASSES_KEY = "onnx_amp.module", "onnx_amp.classes"
"""These keys of a node give the path of the module that made it, and the classes of the modules around it."""
_KEY = "onnx_amp.about"
_FAMILY_KEY = "onnx_amp.families"
_ULTRALYTICS_TASKS = {"detect": "object-detection"}


def class_name(kind: type) -> str:
    """Returns the name that a class has in the metadata."""
    return f"{kind.__module__}.{kind.__qualname__}"


@dataclass
class Families:
    """Holds what the nodes' own metadata cannot say of the modules' classes."""

    bases: dict[str, list[str]] = field(default_factory=dict)
    """This gives each class all those that it derives from."""
    uncalled: dict[str, str] = field(default_factory=dict)
    """This gives the class of each module, by path, whose weights are used by another module's code."""

    @classmethod
    def of(cls, model: ir.Model) -> Self:
        """Reads it from the model. Metadata that cannot be read counts as absent."""
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            stated = json.loads(model.metadata_props[_FAMILY_KEY])
            bases = {name: list(map(str, names)) for name, names in stated["bases"].items()}
            return cls(bases, {path: str(name) for path, name in stated["uncalled"].items()})
        return cls()

    def write_to(self, model: ir.Model) -> None:
        model.metadata_props[_FAMILY_KEY] = json.dumps(asdict(self), sort_keys=True)


@dataclass
class About:
    task: str | None = None
    """This is the model's task, as the hub spells it."""
    classes: list[str] = field(default_factory=list)
    """These are the labels by index.

    For CTC they are pieces of text, with " " between words and "" for a special token.
    """
    blank: int | None = None
    """This is the index of CTC's blank token."""

    @classmethod
    def of(cls, model: ir.Model) -> Self:
        """Reads it from the model. Metadata that cannot be read counts as absent."""
        stated = model.metadata_props
        with suppress(ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
            if _KEY in stated:
                about = json.loads(stated[_KEY])
                return cls(about.get("task"), list(map(str, about.get("classes", []))), about.get("blank"))
            if "character" in stated:
                return cls("image-to-text", ["", *stated["character"].splitlines(), " "], 0)
            if "names" in stated:
                names = ast.literal_eval(stated["names"])
                return cls(_ULTRALYTICS_TASKS.get(stated.get("task", "")), [str(names[key]) for key in sorted(names)])
        return cls()

    def write_to(self, model: ir.Model) -> None:
        model.metadata_props[_KEY] = json.dumps(asdict(self))
