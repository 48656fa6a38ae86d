"""Reads TensorRT's list of an engine's kernels, from the inspector's JSON or from the build log.

Neither is a stable interface, so both readers return None for what they do not recognise.
"""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from onnx_amp.options.choices import Precision, PrecisionName

StoredType = Precision | PrecisionName
_NOT_KERNELS = frozenset({"signal", "wait", "TrainStation", "jmp", "cjmp"})  # These only order the work.
_TYPE_WORDS: dict[StoredType, re.Pattern[str]] = {
    **{name: re.compile(name.scheme.tensorrt_type) for name in PrecisionName if name.scheme},
    Precision.BF16: re.compile(r"\b(?:BFloat16|BF16)\b"),
    Precision.FP16: re.compile(r"\b(?:Half|FP16)\b"),
    Precision.FP32: re.compile(r"\b(?:Float|FP32)\b"),
}
# xmma kernels give the types of the operands, then of the arithmetic, then of the sum: f16f16_f16f32_f32.
# cuBLAS and cuDNN give that of the sum before the size of a tile: h16816gemm, s884cudnn.
_ACCUMULATORS = {
    Precision.FP16: re.compile(r"_f16f16_(?:f16){1,2}_f16_|_h(?:884|1688|16816)"),
    Precision.FP32: re.compile(r"_(?:b?f16|f32){2}_(?:b?f16|t?f32)?f32_f32_|_s(?:884|1688|16816)|_Accfloat"),
}
_ROW = re.compile(
    r"\nName: (?P<name>.*?), LayerType: (?P<kind>\w+), Inputs: \[(?P<inputs>.*?)\], "
    r"(?:Constants: \[(?P<constants>.*?)\], )?Outputs: \[(?P<outputs>.*?)\], "
    r"(?:\w+: [^\n]*?, )*?Tactic(?:Name|Value): (?P<tactic>[^\n]*?), (?:\w+: [^\n]*?, )*?Metadata: ",
    re.DOTALL,
)
_PROFILE = re.compile(r" \[profile (\d+)\]")
_REGION = re.compile(r"_myl(\d+)_\d+$")
_TENSOR = re.compile(r", Dimensions: \[(?P<dims>[^\]]*)\], [^{}]*?Datatype: (?P<type>[^,}]*)")


@dataclass(frozen=True)
class Tensor:
    precision: StoredType | None
    """This is None for wider integers, and where the listing gives no type."""
    size: int | None
    """Counts the elements. It is None when a dimension is dynamic."""

    @property
    def bytes(self) -> int:
        """Returns the tensor's size in bytes, or 0 if the listing does not tell."""
        if self.precision is None or self.size is None:
            return 0
        if isinstance(self.precision, PrecisionName) and self.precision.scheme:
            return self.size * self.precision.scheme.bits // 8
        return self.size * (4 if self.precision is Precision.FP32 else 2)


@dataclass(frozen=True)
class ListedLayer:
    name: str
    kind: str
    tactic: str
    inputs: list[Tensor]
    constants: list[Tensor]
    outputs: list[Tensor]
    nodes: list[str]
    profile: int = 0

    @property
    def precisions(self) -> set[StoredType]:
        """Returns the types of the layer's tensors.

        Single numbers are left out, since a 16-bit product has its alpha and beta in FP32, as constants or as inputs.
        """
        inputs = [tensor for tensor in self.inputs if tensor.size != 1 or self.kind != "gemm"]
        tensors = [*inputs, *self.outputs, *(c for c in self.constants if c.size != 1)]
        return {tensor.precision for tensor in tensors if tensor.precision}

    @property
    def eight_bit(self) -> PrecisionName | None:
        """Returns the 8-bit type of a kernel that reads such activations and has no wider weights, or else None.

        The weights are the largest constant, since scales and biases are smaller.
        """
        largest = max(self.constants, key=lambda tensor: tensor.size or 0, default=None)
        read = [tensor.precision for tensor in self.inputs if isinstance(tensor.precision, PrecisionName)]
        return read[0] if read and (largest is None or largest.precision is read[0]) else None

    @property
    def accumulator(self) -> Precision | None:
        """Returns the accumulator's type, where the tactic's name shows it."""
        return next((precision for precision, words in _ACCUMULATORS.items() if words.search(self.tactic)), None)

    @property
    def is_fused_attention(self) -> bool:
        return self.tactic.startswith(("_gemm_mha", "_fmha")) or self.name.startswith(("_gemm_mha", "_fmha"))


def from_inspector(text: str, node_names: Collection[str]) -> list[ListedLayer] | None:
    mention = _mention_pattern(node_names)
    try:
        layers = [_layer_from_json(entry, mention) for entry in json.loads(text, strict=False)["Layers"]]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return _kernels_among(layers, node_names)


def from_log(messages: Iterable[str], node_names: Collection[str]) -> list[ListedLayer] | None:
    text = next((message for message in messages if message.startswith("Layers:")), "")
    mention = _mention_pattern(node_names)
    # The builder may add words of its own to a mention, and a name may hold a line break.
    to_end_of_row = re.compile(rf"(?:{mention.pattern}|[^\n])*")
    layers, position = [], len("Layers:")
    while (row := _ROW.match(text, position)) and (metadata := to_end_of_row.match(text, row.end())):
        inputs, constants, outputs = (_tensors_from_log(row[part] or "") for part in ("inputs", "constants", "outputs"))
        nodes, profile = mention.findall(metadata[0]), _profile_named_in(row[0])
        layers.append(ListedLayer(row["name"], row["kind"], row["tactic"], inputs, constants, outputs, nodes, profile))
        position = metadata.end()
    # Half a listing would give wrong counts, so it must have been read to the blank line that ends it.
    read_to_end = text.startswith("\n\n", position) or not text[position:].strip()
    return _kernels_among(layers, node_names) if read_to_end else None


def logged_bytes(messages: Iterable[str], what: str) -> int | None:
    """Returns a total of memory from the log. It is the largest, where each profile has its own."""
    totals = (re.match(rf"Total {what} Memory: (\d+)", message) for message in messages)
    return max((int(total[1]) for total in totals if total), default=None)


def profile_count(layers: Iterable[ListedLayer] | None) -> int:
    """Returns how many profiles a listing covers. One that was not recognised is None, and covers none."""
    return 0 if layers is None else max((layer.profile for layer in layers), default=0) + 1


def by_profile(layers: Sequence[ListedLayer]) -> list[list[ListedLayer]]:
    """Returns the layers of each profile in turn. There is always a first profile, though it may be empty."""
    return [[layer for layer in layers if layer.profile == index] for index in range(profile_count(layers))]


def _mention_pattern(node_names: Collection[str]) -> re.Pattern[str]:
    """Returns a pattern for the mention of an ONNX node.

    Names are printed unescaped, so those that hold the closing bracket are tried first, whole.
    """
    awkward = sorted((name for name in node_names if "]" in name), key=len, reverse=True)
    name = "|".join([*map(re.escape, awkward), r"[^\]]*"])
    return re.compile(rf"\[ONNX Layer: ({name})\]")


def _kernels_among(layers: list[ListedLayer], node_names: Collection[str]) -> list[ListedLayer] | None:
    """Returns the layers that are kernels, each with its profile.

    Profiles are listed in turn, and only some rows say which they belong to. A compiled region belongs to one.
    """
    known, kernels, profile = set(node_names), [], 0
    regions = [found[1] if (found := _REGION.search(layer.name)) else layer.name for layer in layers]
    for _, rows in groupby(zip(regions, layers, strict=True), key=itemgetter(0)):
        region = [layer for _, layer in rows]
        profile = max(profile, *(layer.profile for layer in region))
        for layer in (layer for layer in region if layer.kind not in _NOT_KERNELS):
            # A node of a subgraph reads "name | branch | its If".
            nodes = [name if name in known else name.partition(" | ")[0] for name in layer.nodes]
            kernels.append(replace(layer, nodes=nodes, profile=profile))
    return kernels if layers else None


def _profile_named_in(text: str) -> int:
    return max(map(int, _PROFILE.findall(text)), default=0)


def _tensors_from_log(text: str) -> list[Tensor]:
    return [
        Tensor(_precision(found["type"]), _element_count(found["dims"].split(",") if found["dims"] else []))
        for found in _TENSOR.finditer(text)
    ]


def _layer_from_json(entry: Mapping[str, Any], mention: re.Pattern[str]) -> ListedLayer:
    def tensors(key: str) -> list[Tensor]:
        return [
            # TensorRT 10 has one field for the layout and the type, and 11 has two.
            Tensor(_precision(t.get("Datatype") or t.get("Format/Datatype", "")), _element_count(t.get("Dimensions")))
            for t in entry.get(key, [])
        ]

    # Layers that do not come from the graph compiler list their weights by role.
    roles = [value for value in entry.values() if isinstance(value, Mapping) and value.get("Count")]
    weights = [Tensor(_precision(role.get("Type", "")), role["Count"]) for role in roles]
    return ListedLayer(
        name=entry["Name"],
        kind=entry["LayerType"],
        tactic=entry.get("TacticName", ""),
        inputs=tensors("Inputs"),
        constants=tensors("Constants") + weights,
        outputs=tensors("Outputs"),
        nodes=mention.findall(entry.get("Metadata", "")),
        profile=_profile_named_in(json.dumps([entry["Name"], entry.get("Inputs"), entry.get("Outputs")])),
    )


def _precision(description: str) -> StoredType | None:
    return next((precision for precision, words in _TYPE_WORDS.items() if words.search(description)), None)


def _element_count(dims: list[Any] | None) -> int | None:
    if dims is None or not all(str(dim).strip().isdecimal() for dim in dims):
        return None
    return math.prod(map(int, dims))
