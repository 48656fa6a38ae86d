"""Numbers, counts and names, as every message and report spells them."""

import math
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase


def number(value: float) -> str:
    """Spells three digits: 1.13e-03 for an error, 0.25, 17.3, and 84,613 for a peak."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "infinite"
    if 999.5 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.2e}" if 0 < abs(value) < 0.1 else f"{value:.3g}"


def percent(fraction: float) -> str:
    """Spells as many digits as keep a near miss from reading as 0% or 100%."""
    gap = min(abs(fraction), abs(1 - fraction))
    if gap == 0:
        return f"{fraction:.0%}"
    digits = min(6, 1 - math.floor(math.log10(gap * 100))) if gap < 0.01 else 1
    return f"{fraction:.{digits}%}"


def near_one(value: float) -> str:
    return f"{value:.6f}"


def decibels(value: float) -> str:
    return f"{value:.1f} dB" if math.isfinite(value) else number(value)


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + ("es" if noun.endswith(("s", "ch", "x")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def some(names: Sequence[str], shown: int = 3) -> str:
    """Lists the first few names, and says how many more there are."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def commonest(counts: Mapping[str, int], shown: int = 8) -> str:
    """Lists the commonest names, as in "53 Conv, 49 Relu and 3 more"."""
    ordered = sorted(counts.items(), key=lambda item: -item[1])
    listed = ", ".join(f"{count:,} {name}" for name, count in ordered[:shown])
    rest = sum(count for _, count in ordered[shown:])
    return f"{listed} and {rest:,} more" if rest else listed


def names_matching(pattern: str, names: Collection[str]) -> list[str]:
    """Returns the names that a glob matches. A name such as "x[0]" matches only itself, although it reads as a glob."""
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


def visible(text: str) -> str:
    """Returns one line, with control characters spelt out, since a model's names may hold anything."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def qualified(graph: str, name: str) -> str:
    """Returns a node's or a tensor's name in a folder's plan and report. A lone graph has no name, so adds nothing."""
    return f"{graph}:{name}" if graph else name
