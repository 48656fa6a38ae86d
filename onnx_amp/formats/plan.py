"""A precision and a reason for every node: what the planner writes and the rewriter reads."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    computed_field,
    model_validator,
)

from onnx_amp.files import StrPath
from onnx_amp.formats.migrations import migrate_plan
from onnx_amp.formats.scheme import Scheme
from onnx_amp.options.choices import IO, Precision, PrecisionName, Target
from onnx_amp.options.documents import parse_document, read_json
from onnx_amp.outputs.publish import publish_text
from onnx_amp.text import qualified

SpeltScheme = Annotated[
    Scheme,
    PlainValidator(Scheme.parse),
    PlainSerializer(str, return_type=str),
    WithJsonSchema({"type": "string"}),
]
"""A plan holds a scheme by its spelling, such as "int8 per channel"."""


def are_exact_shifts(shifts: tuple[int, int]) -> bool:
    """Returns whether FP32 holds every factor that rescaling by these needs."""
    return max(map(abs, (*shifts, sum(shifts)))) < 120


class Rule(StrEnum):
    """Names what settled a node's precision. The strongest rule comes first."""

    UNTOUCHED = "untouched"
    LEGALITY = "legality"
    OVERRIDE = "override"
    SEARCH = "search"
    RANGE = "range"
    PATTERN = "pattern"
    LIST = "list"
    PROPAGATION = "propagation"


_PROTECTING = frozenset({Rule.OVERRIDE, Rule.SEARCH, Rule.RANGE, Rule.PATTERN, Rule.LIST})


@dataclass(frozen=True, slots=True)
class Quantisation:
    """Says how a node's operands are stored. An operand that has no scheme keeps the node's precision."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    activation: SpeltScheme | None = None
    weights: SpeltScheme | None = None
    """The weights' scales follow from their values, so the plan holds none."""
    scale: float | None = None
    """This is the activation's scale, unless each token has its own."""
    operand: int = 0
    """This says which input the activation is."""
    offsets: tuple[float, ...] = ()
    """These are added to the bias, to make up for the mean error of the rounded weights and activation."""


@dataclass(frozen=True, slots=True)
class Decision:
    __pydantic_config__ = ConfigDict(extra="forbid")

    op: str
    precision: Precision | None
    """None leaves the node's types as they are: it has no floats, or is 16-bit already."""
    rule: Rule
    reason: str
    shifts: tuple[int, int] | None = None
    """The two operands are divided by 2**shift each, and the result is multiplied back in FP32."""
    guard: bool = False
    """Zero is added to its operands, or inside its subgraphs, which stops TensorRT from folding a Cast into it."""
    fp32_accumulator: bool = False
    """TensorRT is asked to sum this FP16 product in FP32."""
    equalising: tuple[int, ...] = ()
    """Each channel of a quantised layer's activation is divided by 2**this, and its weights are multiplied by that."""
    quantisation: Quantisation | None = None
    dropped: bool = False
    """The node is part of a NaN guard that never fires, and is left out."""

    @property
    def is_low(self) -> bool:
        return self.precision is not None and self.precision is not Precision.FP32

    @property
    def weight_shift(self) -> int:
        return self.shifts[1] if self.shifts else 0

    @property
    def packing(self) -> Scheme | None:
        """Returns the scheme of the weights, in a layer that only stores them so and computes in FP16."""
        return self.quantisation.weights if self.quantisation and not self.quantisation.activation else None

    @property
    def stored_as(self) -> str | None:
        """Returns the name of the narrowest format that the node reads."""
        scheme = self.quantisation and (self.quantisation.weights or self.quantisation.activation)
        return scheme.name if scheme else self.precision

    @property
    def is_protected(self) -> bool:
        """Returns whether it is FP32 for the sake of accuracy, so that an engine must not compute it in 16 bits."""
        return self.precision is Precision.FP32 and self.rule in _PROTECTING


class Plan(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    version: Literal[2] = 2
    graph: str
    """This is the fingerprint of the source graph's structure. Retrained weights keep it."""
    precision: Precision
    scheme: SpeltScheme | None = None
    """This scheme was asked for, if nodes may have a `quantisation`. Unless it is for weights, BatchNorm is folded."""
    weights: str | None = None
    """This is the fingerprint of the weights that the activations' scales were measured with."""
    target: Target = Target.TENSORRT
    io: IO = IO.KEEP
    io_names: list[str] = []
    """These inputs and outputs take the precision, although `io` keeps the others."""
    weights_only: bool = False
    """The weights are stored in `precision`, and all computing is FP32."""
    opset: int | None = None
    """The model is upgraded to this opset first, where the precision needs a newer one."""
    nodes: dict[str, Decision]
    """The decisions go by node name, in graph order, subgraphs included."""

    _migrate = model_validator(mode="before")(migrate_plan)

    @property
    def asked_for(self) -> PrecisionName:
        """Returns the `--precision` that made the plan."""
        return PrecisionName(self.scheme.name if self.scheme else self.precision)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def eight_bit(self) -> PrecisionName | None:
        """Returns the name of the scheme, if that has 8 bits."""
        return self.asked_for if self.scheme and self.scheme.bits == 8 else None

    def with_decisions(self, changed: Mapping[str, Decision]) -> Self:
        """Returns a copy in which these decisions replace those of the same nodes."""
        return self.model_copy(update={"nodes": {**self.nodes, **changed}})

    def protected(self) -> Iterator[str]:
        return (name for name, decision in self.nodes.items() if decision.is_protected)

    def narrows(self, name: str | None) -> bool:
        """Returns whether the floating-point input or output of this name takes the precision."""
        return self.io is IO.LOW or name in self.io_names

    @classmethod
    def joined(cls, parts: Mapping[str, "Plan"]) -> "Plan":
        """Returns one plan for a folder, from each graph's by its file name. A lone model's is returned as it is."""
        if "" in parts:
            return parts[""]
        whole = {
            "graph": " ".join(qualified(name, part.graph) for name, part in parts.items()),
            "io_names": sorted({name for part in parts.values() for name in part.io_names}),
            "opset": max((part.opset for part in parts.values() if part.opset), default=None),
            "nodes": {qualified(name, node): each for name, part in parts.items() for node, each in part.nodes.items()},
        }
        return next(iter(parts.values())).model_copy(update=whole)

    def part(self, graph: str) -> "Plan":
        """Returns the plan of one graph in a folder."""
        if not (prefix := qualified(graph, "")):
            return self
        nodes = {name.removeprefix(prefix): each for name, each in self.nodes.items() if name.startswith(prefix)}
        found = re.search(rf"(?:^| ){re.escape(prefix)}(\w+)", self.graph)
        return self.model_copy(update={"graph": found[1] if found else "", "nodes": nodes})

    def save(self, path: StrPath) -> None:
        """Writes JSON with one node a line, so that a plan can be reviewed, edited and diffed."""
        left_out = {
            "nodes",
            "eight_bit",
            *(name for name in ("io_names", "scheme", "weights") if not getattr(self, name)),
        }
        header = json.dumps(self.model_dump(mode="json", exclude=left_out), indent=2).removesuffix("\n}")
        nodes = self.model_dump(mode="json", include={"nodes"}, exclude_defaults=True)["nodes"]
        lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(node)}" for name, node in nodes.items())
        publish_text(path, f'{header},\n  "nodes": {{\n{lines}\n  }}\n}}\n')

    @classmethod
    def load(cls, path: StrPath) -> Self:
        return parse_document(cls, read_json(path), path)


def plan_from(given: Plan | StrPath | None) -> Plan | None:
    """Returns the plan of an option that takes a plan or its file."""
    return given if given is None or isinstance(given, Plan) else Plan.load(given)
