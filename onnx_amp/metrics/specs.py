"""Parses the specs that `--metric` takes, such as `logits:top1>=0.99`, into limits."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnx_amp.errors import InputError, near_names
from onnx_amp.metrics.catalog import (
    DRIFT,
    METRICS,
    TASK_METRICS,
    Definition,
    Scale,
    anything,
    holds_floats,
)
from onnx_amp.metrics.custom import CustomMeter, MetricFunction
from onnx_amp.metrics.limit import Limit
from onnx_amp.options.choices import Precision
from onnx_amp.options.scripts import SCRIPT_IN_METRIC, Script, function_from
from onnx_amp.text import percent

Metric = str | MetricFunction | Mapping[Any, float | str | None]
"""A metric is a spec such as "logits:top1>=0.99", a function, or either as a key to its limit: {psnr: ">=40"}."""

_BOUND = re.compile(r"\s*(?P<operator>[<>]=?|==?|[≤≥])?\s*(?P<number>[^<>=≤≥]*?)\s*")
_SPEC = re.compile(r"(?P<target>[^<>=≤≥]*?)\s*(?:\((?P<options>[^()]*)\))?\s*(?P<bound>[<>=≤≥].*)?")
_NEXT_SPEC = re.compile(r",\s*(?=[^\W\d])(?![^()]*\))")


def parse_limits(metric: Metric | Sequence[Metric] | None, precision: Precision, drift: float) -> list[Limit]:
    """Returns a limit for each metric. One without a bound gets the default of `precision`, or else `drift`."""
    return [_parse_limit(subject, bound, precision, drift) for subject, bound in _subjects_and_bounds(metric)]


def _subjects_and_bounds(metric: Metric | Sequence[Metric] | None) -> Iterator[tuple[str | MetricFunction, str | None]]:
    """Yields each spec or function, with the bound that a mapping gives it."""
    if isinstance(metric, str):
        yield from ((spec, None) for spec in _NEXT_SPEC.split(metric))
    elif isinstance(metric, Mapping):
        yield from ((subject, None if bound is None else str(bound)) for subject, bound in metric.items())
    elif callable(metric):
        yield metric, None
    elif isinstance(metric, Sequence):
        for each in metric:
            yield from _subjects_and_bounds(each)
    elif metric is not None:
        raise InputError(f"A metric is a name such as 'top1>=0.99' or a function, not {metric!r}.")


def _parse_limit(subject: str | MetricFunction, bound: str | None, precision: Precision, drift: float) -> Limit:
    if callable(subject):
        return _custom_limit(getattr(subject, "__name__", type(subject).__name__), subject, bound, drift)
    spec = _SPEC.fullmatch(str(subject).strip())
    if not spec:
        raise InputError(f"Cannot read the metric {subject!r}. Write it as NAME, NAME>=LIMIT or OUTPUT:NAME.")
    target, bound = spec["target"], spec["bound"] or bound
    found = SCRIPT_IN_METRIC.search(target)
    if found and (script := Script.parse(target[found.start() :])):
        aimed_at = target[: found.start()].removesuffix(":") or None
        with function_from(script) as function:
            return replace(_custom_limit(script.function, function, bound, drift), output=aimed_at)
    if target.endswith(".py"):
        raise InputError(f"Name the function too: {target}:FUNCTION.")
    output, _, name = target.rpartition(":")
    definition = _find_metric(name, output)
    limit = _built_in_limit(definition, bound, precision, is_drop=_normalised(name).endswith("drop"))
    if definition is DRIFT and not limit.stated:
        limit = replace(limit, bound=drift)
    return replace(limit, output=output or None, options=_parse_options(definition, spec["options"]))


def _find_metric(name: str, output: str) -> Definition:
    """Returns the metric with this name or alias. `output` serves only to explain a spec in the wrong order."""
    known = {
        _normalised(alias): metric
        for metric in (*METRICS, *TASK_METRICS.values())
        for alias in (metric.name, *metric.aliases)
    }
    known |= {f"{key}drop": metric for key, metric in known.items() if metric.scale is Scale.TASK}
    if _normalised(name) in known:
        return known[_normalised(name)]
    names = [*(metric.name for metric in METRICS), *TASK_METRICS]
    hint = near_names(name, names)
    if _normalised(output) in known:
        hint = f" A limit follows '=', as in {output}=LIMIT, and an output goes first, as in OUTPUT:{output}."
    raise InputError(f"Unknown metric {name!r}.{hint} Choose from {', '.join(names)} or FILE.py:FUNCTION.")


def _built_in_limit(metric: Definition, bound: str | None, precision: Precision, *, is_drop: bool) -> Limit:
    """Returns the limit on a built-in metric, and refuses a bound that is unlikely to mean what the user intends.

    `is_drop` says that the name ended in "drop", as `accuracy-drop` does.
    """
    name, is_agreement = metric.name, metric.scale.has_a_floor
    if bound is None:
        if metric.defaults is None:
            raise InputError(
                f"{name} has no one usual value, so it needs a limit: {name}={0.95 if is_agreement else 0.05}."
            )
        return Limit(metric, metric.defaults[precision is Precision.BF16], is_agreement, stated=False)
    operator, number = _read_bound(name, bound)
    if metric.scale is Scale.TASK and operator == ">=" and number <= 0 and not is_drop:
        operator, number = "<=", -number  # A floor of -x on the difference allows a drop of x.
    if number < 0:
        raise InputError(f"The limit of {name} cannot be negative.")
    is_share = metric.scale not in (Scale.ERROR, Scale.DECIBELS) or metric.show is percent
    if is_share and 1 < number < math.inf:
        raise InputError(f"{name} is a fraction, so write {number:g}% or {number / 100:g}, not {number:g}.")
    if metric.scale is Scale.TASK and not is_drop:
        if operator != ">=" and 0.5 <= number < math.inf:
            raise InputError(
                f"{name}{operator}{number:g} would let {name} drop by {number:.0%}. "
                f"For a floor, write '{name}>={number:g}'; for the largest drop, {name}=0.01."
            )
        return Limit(metric, number, floor=operator == ">=")
    expected = ">=" if is_agreement else "<="
    if operator not in ("=", expected):
        better = "higher" if is_agreement else "lower"
        raise InputError(f"A {better} {name}{' drop' if is_drop else ''} is better, so its limit follows '{expected}'.")
    if metric.scale is Scale.DECIBELS and 0 < number <= 1:
        raise InputError(f"{name} is in decibels, so write a limit such as '{name}>=40', not {number:g}.")
    if metric.scale is Scale.AGREEMENT and operator == "=" and number < 0.5:
        raise InputError(
            f"{name} is 1 when the models agree, so {name}={number:g} would pass nearly anything. "
            f"Write {name}={1 - number:g}, or '{name}>={number:g}' if you mean it."
        )
    return Limit(metric, number, floor=is_agreement)


def _custom_limit(name: str, function: MetricFunction, bound: str | None, drift: float) -> Limit:
    """Returns the limit on a user's function.

    Without a bound, its result is taken for an error and held to the drift budget.
    """
    operator, number = ("<=", drift) if bound is None else _read_bound(name, bound)
    floor = operator == ">="
    name = name.strip("<>")
    name = f"own {name}" if any(name == metric.name for metric in METRICS) else name
    meter = partial(CustomMeter, name, function, higher_is_better=floor)
    definition = Definition(name, meter, Scale.ERROR, None, "{:g}".format, "an output", anything, holds_floats)
    return Limit(definition, number, floor, stated=bound is not None)


def _read_bound(name: str, bound: str) -> tuple[str, float]:
    """Returns the operator, as "<=", ">=" or "=", and the number."""
    found = _BOUND.fullmatch(bound)
    text = found["number"] if found else ""
    try:
        number = float(re.sub("(?i)(%|db)$", "", text)) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if not found or math.isnan(number):
        raise InputError(f"The limit of {name} must be a number, such as 0.99 or 99%, not {bound!r}.")
    first = (found["operator"] or "=")[0]
    return {">": ">=", "≥": ">=", "<": "<=", "≤": "<="}.get(first, "="), number


def _parse_options(metric: Definition, text: str | None) -> dict[str, int]:
    options = {}
    for entry in filter(str.strip, (text or "").split(",")):
        key, _, value = (part.strip() for part in entry.partition("="))
        if key not in metric.options:
            known = f"Its options are {', '.join(metric.options)}." if metric.options else "It has none."
            raise InputError(f"{metric.name} has no option {key!r}. {known}")
        if not value.isdecimal() or int(value) < metric.options[key]:
            raise InputError(f"{key} of {metric.name} must be a whole number from {metric.options[key]} up.")
        options[key] = int(value)
    return options


def _normalised(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())
