"""Reads shapes as trtexec spells them, and ranges by axis name."""

import re
from collections.abc import Mapping, Sequence

from onnx_amp.errors import InputError

Shape = list[int]
Shapes = str | Mapping[str, str | Sequence[int]]
"""Shapes are given as `"ids:4x64,mask:4x64"`, or the same by input name: `{"ids": "4x64", "mask": (4, 64)}`."""
Sizes = tuple[int, int, int]
"""These are the least, the usual and the greatest size of an axis."""
AxisRanges = dict[str, Sizes]

# Names such as input:0 hold colons, so the shape follows the last one. Quotes let a name hold commas too.
_ENTRY = re.compile(r"\s*(?:'(?P<quoted>[^']+)'|(?P<name>[^,]+)):(?P<dims>[^,:]*)(?:,|\Z)")
_SIZES = re.compile(r"[0-9]{1,18}(?:(?::[0-9]{1,18}){2})?")
_AXIS = re.compile(rf"(?:\A|(?<=,))(?P<entry>[^,:=']+=\s*{_SIZES.pattern})\s*(?:,|\Z)")
_DIMS = re.compile(r"[0-9]{1,18}(?:x[0-9]{1,18})*")  # More digits would not fit TensorRT's int64.


def names_an_axis(label: str) -> bool:
    """Returns False for what exporters write on every unknown size, such as "?" or "None". Those need not be equal."""
    return any(map(str.isalpha, label)) and label.casefold() not in ("none", "unk", "unknown")


def parse_shapes(shapes: Shapes | None) -> dict[str, Shape]:
    """Returns the shapes by input name. Entries that give an axis's range are left to `axes_among`."""
    if shapes is None:
        return {}
    if isinstance(shapes, Mapping):
        return {name: _parse_dims(dims, name) for name, dims in shapes.items()}
    if not isinstance(shapes, str) or not shapes or _ENTRY.sub("", _AXIS.sub("", shapes)).strip():
        raise InputError(f"Cannot read {shapes!r}. Write NAME:4x64 or AXIS=MIN:OPT:MAX, with commas between them.")
    axes_among(shapes)  # This refuses a range that cannot be read.
    found: dict[str, Shape] = {}
    for entry in _ENTRY.finditer(_AXIS.sub("", shapes)):
        name = entry["quoted"] or entry["name"]
        shape = _parse_dims(entry["dims"], name)
        if found.setdefault(name, shape) != shape:
            raise InputError(
                f"{name!r} is given both {spell_shape(found[name])} and {spell_shape(shape)}. "
                "For a range, give --min-shapes and --max-shapes; for several profiles, repeat --profile."
            )
    return found


def axes_among(shapes: Shapes | None) -> AxisRanges:
    """Returns the entries that give an axis's range, such as `batch=1:4:8`."""
    entries = [found["entry"] for found in _AXIS.finditer(shapes)] if isinstance(shapes, str) else []
    return parse_profile(",".join(entries)) if entries else {}


def _parse_dims(dims: object, name: str) -> Shape:
    text = ("x".join(map(str, dims)) or "scalar") if isinstance(dims, list | tuple) else dims
    if text == "scalar":
        return []
    if isinstance(text, str) and _DIMS.fullmatch(text.strip()):
        return [int(size) for size in text.split("x")]
    raise InputError(f"{dims!r} is not a shape for {name!r}. Write whole sizes, such as 8x3x224x224.")


def parse_profile(profile: object) -> AxisRanges:
    """Reads the least, the usual and the greatest size of each named axis, as in `"batch=1:4:8,length=64"`."""
    found: AxisRanges = {}
    for entry in profile.split(",") if isinstance(profile, str) else [""]:
        name, _, sizes = (part.strip() for part in entry.rpartition("="))
        numbers = [int(size) for size in sizes.split(":")] if _SIZES.fullmatch(sizes) else []
        if not name or not numbers or numbers != sorted(numbers):
            raise InputError(
                f"Cannot read {entry or profile!r}. Write AXIS=MIN:OPT:MAX with sizes that do not shrink, or AXIS=SIZE."
            )
        given = numbers[0], numbers[len(numbers) // 2], numbers[-1]
        if found.setdefault(name, given) != given:
            both = " and ".join(spell_profile({name: each}) for each in (found[name], given))
            raise InputError(f"An axis is given twice, as {both}. For several profiles, repeat --profile.")
    return found


def spell_shape(shape: Sequence[int]) -> str:
    """Spells a shape as trtexec does, with "?" for a dynamic size."""
    return "x".join("?" if dim < 0 else str(dim) for dim in shape) or "scalar"


def spell_profile(ranges: AxisRanges) -> str:
    """Spells ranges in the form that `parse_profile` reads."""
    texts = {name: ":".join(map(str, sizes if len(set(sizes)) > 1 else sizes[:1])) for name, sizes in ranges.items()}
    return ",".join(f"{name}={text}" for name, text in texts.items())
