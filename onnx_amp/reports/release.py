"""Defines what a report says of a release: what went into it, and how it differs from an earlier one."""

from onnx_amp.checks import Record
from onnx_amp.exporters.saved_preprocess import Preprocessing


class Ingredients(Record):
    weights: str
    """This is a hash of the values of the source's constants. The plan has the hash of its graph."""
    samples: str | None = None
    """This is a hash of the inputs and their labels, in any order. Images, texts and sounds are hashed as given."""
    items: int | None = None
    preprocessing: Preprocessing | None = None
    """This preprocessing turned the images, texts or sounds into feeds."""


class PartChange(Record):
    name: str
    """The name is weights, graph, samples, preprocessing, plan or versions."""
    changed: bool | None
    """This is None where one of the reports does not record the part."""
    detail: str = ""


class ShownValue(Record):
    value: float
    text: str


class FigureChange(Record):
    name: str
    earlier: ShownValue | None
    now: ShownValue | None


class Changes(Record):
    """Says how a run differs from the report that was given to --compare."""

    parts: list[PartChange]
    figures: list[FigureChange]
