"""Figures and names as every renderer spells them."""

import math
from collections.abc import Mapping

_NAMES_SHOWN = 8


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def share(fraction: float) -> str:
    """Never rounded to all or to none."""
    if 0.999 < fraction < 1:
        return ">99.9%"
    if 0 < fraction < 0.001:
        return "<0.1%"
    return f"{fraction:.0%}" if fraction in (0, 1) else f"{fraction:.1%}"


def small(value: float) -> str:
    """An error, such as 1.13e-03."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "infinite"
    return f"{value:.2e}" if value else "0"


def tally(counts: Mapping[str, int], limit: int = _NAMES_SHOWN) -> str:
    """Such as "53 Conv, 49 Relu and 3 more", commonest first."""
    ordered = sorted(counts.items(), key=lambda item: -item[1])
    shown = ", ".join(f"{count:,} {name}" for name, count in ordered[:limit])
    rest = sum(count for _, count in ordered[limit:])
    return f"{shown} and {rest:,} more" if rest else shown
