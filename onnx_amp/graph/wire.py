"""Swaps tensors in and out of a serialised model without parsing the rest of it.

Protobuf copies every weight to parse a model, and again to serialise it. Walking the encoding instead lets
embedded weights be streamed like external ones.
"""

import mmap
from collections.abc import Callable, Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from onnx_amp.graph.tensors import StreamedTensor

Buffer = bytes | mmap.mmap
Part = bytes | StreamedTensor

# For each message of onnx.proto, the fields that can lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_DEPTH = 100  # protobuf's own limit


class Field(NamedTuple):
    number: int
    start: int
    body: int
    """This is where the content of a length-delimited field starts. For the other kinds it equals `end`."""
    end: int


def fields(buffer: Buffer, start: int, end: int) -> Iterator[Field]:
    while start < end:
        tag, position = _read_varint(buffer, start, end)
        kind = tag & 7
        if kind == _DELIMITED:
            length, body = _read_varint(buffer, position, end)
            stop = body + length
        elif kind == _VARINT:
            body = stop = _read_varint(buffer, position, end)[1]
        elif kind in _FIXED_BYTES:
            body = stop = position + _FIXED_BYTES[kind]
        else:
            raise DecodeError("it is not in protobuf format")
        if not tag >> 3:
            raise DecodeError("it is not in protobuf format")
        if stop > end:
            raise DecodeError("it ends early, so it is truncated or not in protobuf format")
        yield Field(tag >> 3, start, body, stop)
        start = stop


def delimited(number: int, parts: list[Part]) -> list[Part]:
    """Returns a length-delimited field that holds `parts`."""
    return [_varint(number << 3 | _DELIMITED) + _varint(size_of(parts)), *parts]


def size_of(parts: list[Part]) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)


def replace_tensors(
    model: Buffer, worth_entering: Callable[[int, int], bool], replace: Callable[[int, int], list[Part]]
) -> list[Part]:
    """Returns the model, with `replace(start, end)` for each tensor that lies in spans worth entering."""

    def visit(message: str, start: int, end: int, depth: int) -> list[Part]:
        if message == "tensor":
            return replace(start, end)
        if depth > _MAX_DEPTH:
            raise DecodeError("its subgraphs are nested too deeply")
        parts: list[Part] = []
        copied = start
        for field in fields(model, start, end):
            child = _CHILDREN[message].get(field.number)
            if child and worth_entering(field.body, field.end):
                parts.append(model[copied : field.start])
                parts += delimited(field.number, visit(child, field.body, field.end, depth + 1))
                copied = field.end
        return [*parts, model[copied:end]]

    return visit("model", 0, len(model), 0)


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = buffer[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise DecodeError("it ends early, so it is truncated or not in protobuf format")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
