"""Works out an engine's profiles from what the user asked for, and from the samples.

An axis takes its range from the first of these that has one: the profile that names it, an input whose shapes are
given, the axes that it follows from, and the samples. So its dimensions agree, as TensorRT requires.
"""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from onnx_amp.errors import InputError
from onnx_amp.options.shapes import AxisRanges, Sizes, spell_profile, spell_shape
from onnx_amp.runtimes.arrays import require_feed
from onnx_amp.runtimes.results import Port, Profile, ShapeRange
from onnx_amp.runtimes.tensorrt.axes import Axes, SampleSizes, axis_name, places_of, size_pattern, unnamed_axis
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest, covers, extent, needs_range, spell_range
from onnx_amp.text import some

_Feeds = Mapping[str, NDArray[Any]]


class ResolvedProfiles(NamedTuple):
    profiles: list[Profile]
    """There is at least one, and no two are the same."""
    remarks: list[str]
    narrow: list[AxisRanges]
    """Holds each profile by axis, if the remarks say that the samples limit it."""


def resolve_profiles(inputs: Sequence[Port], request: ShapeRequest, samples: Iterable[_Feeds]) -> ResolvedProfiles:
    """Returns the profiles for these inputs. The samples are read only if the request leaves an axis open."""
    request.check_names(inputs)
    shaped = {port.name: _checked(port, limits) for port in inputs if (limits := request.range_of(port))}
    ports = list(filter(needs_range, inputs))
    axes = Axes.of(inputs)
    drafts = [_ProfileDraft(ports, axes, shaped, given) for given in request.profiles]
    if unsettled := next((draft for draft in drafts if draft.ports_without_range()), None):
        rows = _sample_sizes([port for port in ports if port.name not in shaped], samples)
        if not rows:
            raise InputError(_missing_range_message(unsettled))
        axes = Axes.of(inputs, rows).with_sums(rows, (name for given in request.profiles for name in given))
        if any(request.profiles):
            drafts = [
                _ProfileDraft(ports, axes, shaped, given, _samples_within(given, axes, rows) or rows)
                for given in request.profiles
            ]
        else:
            drafts = [_ProfileDraft(ports, axes, shaped, {}, group) for group in _split_prompts_from_steps(rows)]
    profiles = [draft.profile() for draft in drafts]
    distinct = [each for index, each in enumerate(profiles) if each not in profiles[:index]]
    remarks = _remarks(drafts)
    return ResolvedProfiles(distinct, remarks, [draft.by_axis() for draft in drafts] if remarks else [])


def widening_advice(profiles: Iterable[AxisRanges]) -> str:
    """Returns the advice to widen profiles that came from the samples, with their --profile flags."""
    flags = " ".join(f"--profile {shlex.quote(text)}" for text in dict.fromkeys(map(spell_profile, profiles)))
    return (
        "The engine takes no size beyond those of the samples, in the batches that they ran in. "
        f"Each axis below is one exact size, or MIN:USUAL:MAX. To allow others, widen these: {flags}"
    )


def spanning_profile(profiles: Iterable[AxisRanges]) -> AxisRanges:
    """Returns one profile that covers all of these."""
    whole: AxisRanges = {}
    for name, sizes in (entry for profile in profiles for entry in profile.items()):
        low, usual, high = whole.get(name, sizes)
        whole[name] = min(low, sizes[0]), max(usual, sizes[1]), max(high, sizes[2])
    return whole


@dataclass
class _ProfileDraft:
    """Works out one profile, axis by axis."""

    ports: Sequence[Port]
    axes: Axes
    shaped: Mapping[str, ShapeRange]
    """Holds the ranges that the user gave by input."""
    given: AxisRanges
    """Holds the ranges that the user gave by axis."""
    rows: Sequence[SampleSizes] = ()
    """Holds the samples' sizes, with the commonest first."""

    def __post_init__(self) -> None:
        self.sampled: AxisRanges = {}
        self._known: dict[str, Sizes | None] = dict(self.given)

    def ports_without_range(self) -> list[Port]:
        return [port for port in self.ports if None in self._dimensions(port).values()]

    def axes_without_range(self) -> list[str]:
        names = dict.fromkeys(self.axes.at.values())
        return [name for name in names if self._sizes(name) is None and self.axes.is_free(name)]

    def profile(self) -> Profile:
        return {port.name: _checked(port, self._range(port)) for port in self.ports}

    def by_axis(self) -> AxisRanges:
        """Returns the ranges that --profile would need to give the same profile."""
        ranges = self.sampled | self.given
        return {name: ranges[name] for name in (*self.axes.at.values(), *self.given) if name in ranges}

    def _range(self, port: Port) -> ShapeRange:
        dims = {index: (size,) * 3 for index, size in enumerate(size_pattern(port))}
        dims |= {index: sizes for index, sizes in self._dimensions(port).items() if sizes}
        low, usual, high = ([sizes[bound] for sizes in dims.values()] for bound in range(3))
        return ShapeRange(min=low, opt=usual, max=high)

    def _dimensions(self, port: Port) -> dict[int, Sizes | None]:
        """Returns the range of each dynamic dimension of an input, by index. It is None where nothing gives one."""
        found = {}
        for _, index in places_of(port):
            name = self.axes.at[port.name, index]
            is_named_in_profile = bool({name, *self.axes.sources(name)} & self.given.keys())
            has_own_shapes = port.name in self.shaped and not is_named_in_profile
            found[index] = self.shaped[port.name].sizes_at(index) if has_own_shapes else self._sizes(name)
        return found

    def _sizes(self, name: str) -> Sizes | None:
        if name not in self._known:
            if self.axes.sources(name) & self.given.keys():  # The shapes were written for other sizes of those axes.
                asked = self._from_formula(name) or self._from_shapes(name)
            else:
                asked = self._from_shapes(name) or self._from_formula(name)
            self._known[name] = asked or self._from_samples(name)
        return self._known[name]

    def _from_shapes(self, name: str) -> Sizes | None:
        places = (place for place, axis in self.axes.at.items() if axis == name and place[0] in self.shaped)
        return next((self.shaped[port].sizes_at(index) for port, index in places), None)

    def _from_formula(self, name: str) -> Sizes | None:
        formula = self.axes.formulas.get(name)
        operands = {axis: sizes for axis in (formula.axes if formula else ()) if (sizes := self._sizes(axis))}
        if formula is None or len(operands) < len(formula.axes):
            return None
        low, usual, high = (formula.size({axis: operands[axis][bound] for axis in operands}) for bound in range(3))
        return max(low, 0), max(usual, 0), max(high, 0)

    def _from_samples(self, name: str) -> Sizes | None:
        places = [place for place, axis in self.axes.at.items() if axis == name and place[0] not in self.shaped]
        sizes = [row[places[0]] for row in self.rows] if places else []
        if not sizes:
            return None
        self.sampled[name] = min(sizes), sizes[0], max(sizes)
        return self.sampled[name]


def _sample_sizes(ports: Sequence[Port], samples: Iterable[_Feeds]) -> list[SampleSizes]:
    """Returns each set of the samples' shapes once, with the commonest first.

    The engine is tuned for that one, since its shapes agree.
    """
    seen = Counter(tuple(tuple(extent(port, require_feed(feeds, port.name))) for port in ports) for feeds in samples)
    for port, shapes in zip(ports, zip(*seen, strict=True), strict=False):
        if len({len(shape) for shape in shapes}) > 1:
            raise InputError(
                f"The samples give {port.name!r} different ranks, and an engine takes only one. "
                "Give it the same number of axes in every sample."
            )
        for shape in set(shapes):
            _require_fit(port, shape)
    rows: list[SampleSizes] = [
        {place: shape[place[1]] for port, shape in zip(ports, shapes, strict=True) for place in places_of(port)}
        for shapes, _ in seen.most_common()
    ]
    return sorted(rows, key=_has_empty_input)  # Nothing is learnt from tuning for no work.


def _has_empty_input(row: SampleSizes) -> bool:
    return 0 in row.values()


def _split_prompts_from_steps(rows: Sequence[SampleSizes]) -> list[Sequence[SampleSizes]]:
    """Splits a generator's samples into prompts and steps, which each need their own kernels.

    Its prompts meet an empty cache, and its steps are one token long.
    """
    prompts = [row for row in rows if _has_empty_input(row)]
    steps = [row for row in rows if not _has_empty_input(row)]
    single = [place for place in rows[0] if steps and all(row[place] == 1 for row in steps)]
    return [prompts, steps] if any(row[place] > 1 for row in prompts for place in single) else [rows]


def _samples_within(given: AxisRanges, axes: Axes, rows: Sequence[SampleSizes]) -> list[SampleSizes]:
    """Returns the samples whose sizes lie inside the `given` ranges."""
    first = {name: place for place, name in reversed(axes.at.items()) if name in given and place in rows[0]}
    limits = {place: given[name] for name, place in first.items()}
    return [row for row in rows if all(low <= row[place] <= high for place, (low, _, high) in limits.items())]


def _remarks(drafts: Sequence[_ProfileDraft]) -> list[str]:
    """Warns of ranges that came from the samples.

    Those come in full batches and at a few lengths, so a range that spans them may refuse real inputs.
    """
    ports, axes = drafts[0].ports, drafts[0].axes
    named = {axis_name(port, index) for port in ports for _, index in places_of(port)}
    inner = {name for (_, index), name in axes.at.items() if index > 0 and name in named}
    if any(inner & draft.sampled.keys() for draft in drafts):
        return [widening_advice(draft.by_axis() for draft in drafts)]
    for port in ports:
        least = [draft.sampled.get(axes.at.get((port.name, 0), ""), (0,))[0] for draft in drafts]
        if not port.is_shape_tensor and port.name not in drafts[0].shaped and min(least) > 1:
            span = spell_range(drafts[0].profile()[port.name])
            return [
                f"The engine takes {port.name!r} only at {span}, the size of the batches that the samples ran in. "
                "For other sizes, give --min-shapes and --max-shapes, or min_shapes and max_shapes in a recipe."
            ]
    return []


def _missing_range_message(draft: _ProfileDraft) -> str:
    ports = draft.ports_without_range()
    described = [
        f"{port.name!r} (its values set a shape)"
        if port.is_shape_tensor
        else f"{port.name!r} ({spell_shape(port.shape)})"
        for port in ports
    ]
    first = ports[0]
    sizes = [8 if size < 0 else size for size in size_pattern(first)]
    names = draft.axes_without_range()
    by_axis = f"--profile {shlex.quote(spell_profile(dict.fromkeys(names, (1, 8, 64))))} for a range by axis, "
    are_named = names and not set(names) & set(map(unnamed_axis, draft.axes.at))
    return (
        f"An engine needs a range for each dynamic input, and there is none for {some(described, 4)}. Give "
        f"{by_axis if are_named else ''}--shapes {first.name}:{spell_shape(sizes)} for one size, --min-shapes, "
        "--opt-shapes and --max-shapes for a range, or --data."
    )


def _require_fit(port: Port, shape: Sequence[int]) -> None:
    pattern = size_pattern(port)
    if len(shape) != len(pattern) or any(f not in (-1, d) for f, d in zip(pattern, shape, strict=True)):
        raise InputError(f"{spell_shape(shape)} does not fit the input {port.name!r}, which is {spell_shape(pattern)}.")


def _checked(port: Port, limits: ShapeRange) -> ShapeRange:
    for shape in limits.bounds:
        _require_fit(port, shape)
    if not covers(limits, limits.opt):
        raise InputError(
            f"The shapes of {port.name!r} must not shrink from min to opt to max, but they are "
            f"{spell_shape(limits.min)}, {spell_shape(limits.opt)} and {spell_shape(limits.max)}."
        )
    return limits
