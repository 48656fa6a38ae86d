"""What a report says of a release: what went into it, and how it differs from an earlier one."""

from onnx_amp.checks import Record
from onnx_amp.exporters.saved_preprocess import Preprocessing


class Ingredients(Record):
    weights: str
    """A hash of the values of the source's constants. The plan has the hash of its graph."""
    samples: str | None = None
    """A hash of the inputs and their labels, in any order. Images, texts and sounds count as they were given."""
    items: int | None = None
    preprocessing: Preprocessing | None = None
    """What turned those images, texts or sounds into feeds."""


class PartChange(Record):
    name: str
    """weights, graph, samples, preprocessing, plan or versions."""
    changed: bool | None
    """None where one of the reports does not record it."""
    detail: str = ""


class Amount(Record):
    value: float
    text: str


class FigureChange(Record):
    name: str
    earlier: Amount | None
    now: Amount | None


class Changes(Record):
    """How a run differs from the report that was given to --compare."""

    parts: list[PartChange]
    figures: list[FigureChange]
