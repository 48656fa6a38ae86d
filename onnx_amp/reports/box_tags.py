"""Decides where the page writes each box's class and score on a picture."""

from typing import NamedTuple

from onnx_amp.metrics.result import ShownSample

_TAG_HEIGHT = 12
_LETTER_WIDTH = 4.7
_LONGEST_LABEL = 24
_CHANGES = {"reference": "lost: ", "candidate": "gained: "}


class Tag(NamedTuple):
    """Holds a box's class and score, and the place on the picture where they are written."""

    text: str
    x: int
    y: int
    width: int
    is_unmatched: bool
    height: int = _TAG_HEIGHT

    def overlaps(self, other: "Tag") -> bool:
        return abs(self.y - other.y) < self.height and -self.width < self.x - other.x < other.width


def box_tags(example: ShownSample, width: int) -> list[Tag]:
    """Places the tags, those of changed boxes first. A tag with no free place in its box is left to the tooltip."""
    height = width / example.aspect
    tags: list[Tag] = []
    for box in sorted(example.boxes, key=lambda box: not box.is_unmatched):
        if box.model == "candidate" and not box.is_unmatched:
            continue
        change = _CHANGES[box.model] if box.is_unmatched else ""
        text = f"{change}{box.label[:_LONGEST_LABEL]} {box.score:.2f}"
        left, top, _, bottom = box.corners
        length = round(_LETTER_WIDTH * len(text)) + 4
        x = round(max(0, min(left * width, width - length)))
        above = round(top * height) - _TAG_HEIGHT
        lowest = min(bottom * height, height - _TAG_HEIGHT)
        rows = [y for y in range(above, above + 4 * _TAG_HEIGHT, _TAG_HEIGHT) if 0 <= y <= lowest]
        places = (Tag(text, x, y, length, box.is_unmatched) for y in rows)
        if free := next((place for place in places if not any(map(place.overlaps, tags))), None):
            tags.append(free)
    return tags
