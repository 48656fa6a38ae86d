"""Which outputs become which inputs: in the next step of one graph, or in another graph."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from onnx_amp.errors import InputError, near_names
from onnx_amp.graph.interface import TensorSpec
from onnx_amp.text import names_matching, some

LOGITS = "logits"
CACHE_INPUTS = "past_key_values"
CACHE = f"present*={CACHE_INPUTS}*"
"""This links a decoder's key-value cache, under the names that Optimum gives it."""

_FLOATS = "bfloat16", "float16", "float32"
_NEXT = re.compile(r"(?<![a-z])(new|next|out(put)?|updated|in(put)?|init(ial)?|prev(ious)?|last|final)(?![a-z])|[\W_]")
_STATE = re.compile(r"state|cache|hidden|memory|^[hc]\d*n?$")


@dataclass(frozen=True)
class Links:
    pairs: tuple[tuple[str, str], ...] = ()
    """An output's name, and an input's."""

    @classmethod
    def matching(cls, entries: Iterable[str], outputs: Collection[str], inputs: Collection[str]) -> Self:
        """Reads entries of the form OUTPUT=INPUT.

        Each * on the right stands for what the same * on the left matched.
        """
        pairs = []
        for source, _, target in (entry.partition("=") for entry in entries):
            pattern = re.compile("(.*)".join(map(re.escape, source.split("*"))), re.DOTALL)
            for found in filter(None, map(pattern.fullmatch, outputs)):
                parts = zip(target.split("*"), (*found.groups(), ""), strict=True)
                pairs.append((found[0], "".join(fixed + matched for fixed, matched in parts)))
        return cls(tuple(dict.fromkeys(pair for pair in pairs if pair[1] in inputs)))

    def with_partners(self, names: Iterable[str]) -> set[str]:
        """Returns the names, and the other end of each link that has one, since both ends need the same type."""
        found = set(names)
        return found | {name for pair in self.pairs if not found.isdisjoint(pair) for name in pair}


def state_links(entries: Sequence[str], outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> Links:
    """Returns the links that --state gives, after checking them against the model."""
    given, taken = ({spec.name: spec for spec in specs} for specs in (outputs, inputs))
    for entry in (entry for entry in entries if not Links.matching([entry], given, taken).pairs):
        source, _, target = entry.partition("=")
        kind, name, known = ("input", target, taken) if fnmatch.filter(given, source) else ("output", source, given)
        is_reversed = Links.matching([f"{target}={source}"], given, taken).pairs
        hint = f" The output comes first: {target}={source}." if is_reversed else near_names(name, known)
        raise InputError(f"--state {entry}: the model has no {kind} '{name}', only {some(list(known), 8)}.{hint}")
    links = Links.matching(entries, given, taken)
    for output, name in links.pairs:
        if sum(to == name for _, to in links.pairs) > 1:
            raise InputError(f"--state feeds more than one output to '{name}'. Give each input one output.")
        if not could_feed(given[output], taken[name]):
            raise InputError(
                f"--state: the output {given[output]} does not fit the input {taken[name]}. "
                "Pair each output with an input of its own type and shape."
            )
    return links


def states_by_name(outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> list[str]:
    """Returns the entries for --state that the names and shapes suggest, if any."""
    if Links.matching([CACHE], [spec.name for spec in outputs], [spec.name for spec in inputs]).pairs:
        return [CACHE]
    return [
        f"{output.name}={spec.name}"
        for spec in inputs
        for output in outputs
        if could_feed(output, spec) and len(inputs) > 1 and _is_named_alike(output.name, spec.name)
    ]


def could_feed(output: TensorSpec, spec: TensorSpec) -> bool:
    if output.shape is None or spec.shape is None:
        return output.dtype == spec.dtype
    sizes = [pair for pair in zip(output.shape, spec.shape, strict=False) if all(isinstance(n, int) for n in pair)]
    return output.dtype == spec.dtype and len(output.shape) == len(spec.shape) and all(a == b for a, b in sizes)


def _is_named_alike(output: str, name: str) -> bool:
    """Returns whether the names pair up, as state and stateN do, or h0 and hn, or cache_in and cache_out."""
    first, second = (_NEXT.sub("", each.casefold()) for each in (output, name))
    return bool(_STATE.search(second)) and (first == second or first.rstrip("n12") == second.rstrip("0"))


def named_ends(patterns: str, specs: Sequence[TensorSpec]) -> set[str]:
    """Returns the floating-point inputs and outputs that the patterns of --io match."""
    floats = [spec.name for spec in specs if spec.is_tensor and spec.dtype is not None and spec.dtype.name in _FLOATS]
    found = set()
    for pattern in [patterns] if patterns in floats else filter(None, map(str.strip, patterns.split(","))):
        if not (names := names_matching(pattern, floats)):
            raise InputError(
                f"--io: no floating-point input or output is named '{pattern}'."
                f"{near_names(pattern, ['keep', 'low', *floats])} Give keep, low, or names such as {some(floats)}."
            )
        found.update(names)
    return found
