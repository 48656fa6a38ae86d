"""The size of an axis: a number, or a product of numbers that are known only when the model runs."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple


class Dynamic(NamedTuple):
    """A dynamic size is `factor` times each of the symbols. Two that compare equal are equal in every run."""

    symbols: tuple[int, ...]
    factor: int = 1


Size = int | Dynamic
SymbolicShape = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    factor, symbols = 1, list[int]()
    for size in sizes:
        factor *= size if isinstance(size, int) else size.factor
        symbols += () if isinstance(size, int) else size.symbols
    return Dynamic(tuple(sorted(symbols)), factor) if symbols and factor else factor


def quotient(whole: Size, part: Size) -> Size | None:
    """Returns the quotient, or None unless it is a whole number in every run."""
    above, below = (Dynamic((), size) if isinstance(size, int) else size for size in (whole, part))
    if below.factor <= 0 or above.factor % below.factor or not Counter(below.symbols) <= Counter(above.symbols):
        return None
    symbols = Counter(above.symbols) - Counter(below.symbols)
    return product([Dynamic(tuple(symbols.elements()), above.factor // below.factor)])


def at_most(size: Size | None) -> float:
    """Returns the most elements that an axis of this size can have."""
    return size if isinstance(size, int) else math.inf


class Symbols:
    """Makes the dynamic sizes of one model, and remembers how they are related."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._by_meaning: dict[Hashable, Dynamic] = {}
        self._ceilings: dict[Size, Size] = {}
        self._broadcast_from: dict[Size, frozenset[Size]] = {}

    def new(self, meaning: Hashable = None) -> Dynamic:
        """Returns the same symbol whenever it is given the same meaning."""
        fresh = Dynamic((next(self._numbers),))
        return fresh if meaning is None else self._by_meaning.setdefault(meaning, fresh)

    def no_more_than(self, ceiling: Dynamic) -> Dynamic:
        """Returns a symbol for the smaller of `ceiling` and a positive number."""
        size = self.new()
        self._ceilings[size] = ceiling
        return size

    def broadcast(self, sizes: Iterable[Size | None]) -> Size | None:
        """Returns the size that these are broadcast to. Any dynamic one may be 1, and so says nothing of the others."""
        different = set(sizes) - {1}
        if fixed := [size for size in different if isinstance(size, int)]:
            return fixed[0]
        if None in different:
            return None
        parts = {part for size in different if size for part in self._parts(size)}
        parts -= {part for part in parts if self._ceilings.get(part) in parts}
        if len(parts) <= 1:
            return next(iter(parts), 1)
        whole = self.new(frozenset(parts))
        self._broadcast_from[whole] = frozenset(parts)
        return whole

    def vanishes_with(self, size: Size, other: Dynamic) -> bool:
        """Returns whether `size` is 0 whenever `other` is."""
        is_multiple = isinstance(size, Dynamic) and set(other.symbols) <= set(size.symbols)
        return is_multiple or self._parts(other) <= self._parts(size)

    def sum(self, sizes: Sequence[Size | None]) -> Size | None:
        """Returns None for a sum that may be negative, since no symbol is."""
        if None in sizes:
            return None
        fixed = sum(size for size in sizes if isinstance(size, int))
        dynamic = sorted(size for size in sizes if isinstance(size, Dynamic))
        if not dynamic or (len(dynamic) == 1 and not fixed):
            return dynamic[0] if dynamic else fixed
        return self.new((fixed, *dynamic)) if fixed >= 0 else None

    def _parts(self, size: Size) -> frozenset[Size]:
        return self._broadcast_from.get(size) or frozenset([size])
