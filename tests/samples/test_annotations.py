"""Boxes are found beside their images, in COCO's and YOLO's forms, and a bad file is named."""

import json

import numpy as np
import pytest

from onnx_amp.errors import InputError
from onnx_amp.exporters.preprocess import Placement
from onnx_amp.samples.media_files import find_annotations

SIZE, HALVED = (200, 100), Placement(0.5, 0.5, 0, 25)
PLACED = [[25, 35, 75, 65]]


def truths(root, files, images=("a.jpg",)):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    found = find_annotations(root, [root / image for image in images])
    return found and [each.place(SIZE, HALVED, (100, 100)) for each in found.by_image.values()]


def coco(image=(), **annotation):
    return json.dumps(
        {
            "images": [{"id": 7, "file_name": "a.jpg", **dict(image)}],
            "annotations": [{"image_id": 7, "category_id": 3, "bbox": [50, 20, 100, 60], **annotation}],
            "categories": [{"id": 3, "name": "car"}],
        }
    )


@pytest.mark.parametrize(
    "text",
    [
        "3 0.5 0.5 0.5 0.6",
        "\ufeff3\t.5\t.5\t.5\t.6\r\n\r\n",
        "# a car\n3.0 0,5 0,5 0,5 0,6\n",
        "3,0.5,0.5,0.5,0.6",
        "3, 0.5, 0.5, 0.5, 6e-1",
        "3 0.25 0.2 0.75 0.2 0.5 0.8",
    ],
)
def test_yolo_lines_as_people_write_them(tmp_path, text):
    [boxes] = truths(tmp_path, {"a.txt": text})
    assert boxes.classes == [3]
    np.testing.assert_allclose(boxes.corners, PLACED)


@pytest.mark.parametrize("files", [{"a.TXT": "3 .5 .5 .5 .6"}, {"BOXES.JSON": coco()}])
def test_a_suffix_may_be_in_capitals(tmp_path, files):
    assert truths(tmp_path, files)[0].classes == [3]


def test_yolo_labels_lie_beside_the_images_folder_and_a_bare_image_has_no_objects(tmp_path):
    found = truths(tmp_path, {"labels/val/a.txt": "3 .5 .5 .5 .6"}, ["images/val/a.jpg", "images/val/b.jpg"])
    assert [len(boxes.corners) for boxes in found] == [1, 0]


@pytest.mark.parametrize(
    "line", ["3 100 50 100 60", "car .5 .5 .5 .6", "3 .5 .5 .5", "1.5 .5 .5 .5 .6", "3 .5 .5 -.2 .6"]
)
def test_a_bad_yolo_line_is_named(tmp_path, line):
    with pytest.raises(InputError, match=r"a\.txt, line 2: expected"):
        truths(tmp_path, {"a.txt": f"\n{line}"})


@pytest.mark.parametrize("files", [{"a.txt": "a photo of 2 cats"}, {"a.txt": "3"}, {"found.json": '[{"bbox": []}]'}])
def test_other_files_are_not_boxes(tmp_path, files):
    assert truths(tmp_path, files) is None


@pytest.mark.parametrize(
    "text",
    [
        coco(),
        coco(image_id="7", category_id="3", iscrowd="0"),
        coco({"file_name": "C:\\photos\\a.jpg"}),
        coco({"width": 400, "height": 200}, bbox=[100, 40, 200, 120]),
    ],
)
def test_coco_boxes_follow_their_image(tmp_path, text):
    [boxes] = truths(tmp_path, {"annotations/instances.json": text})
    assert (boxes.classes, boxes.crowds, boxes.categories) == ([3], [False], {3: "car"})
    np.testing.assert_allclose(boxes.corners, PLACED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (coco(bbox=[1, 2, 3]), "a bbox is left, top, width and height"),
        (coco(bbox=[1, 2, -3, 4]), "a bbox is left, top, width and height"),
        (coco(category_id=9), "category_id 9 is not among"),
        (coco(image_id=8), "no annotation's image_id"),
        (coco().replace("categories", "kinds"), "'categories' is missing"),
        (coco({"file_name": "b.jpg"}), "name no image"),
        (coco({"width": 100, "height": 200}), "turned"),
        (coco()[:-20], "JSON"),
    ],
)
def test_a_bad_coco_file_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as raised:
        truths(tmp_path, {"boxes.json": text})
    assert "boxes.json" in str(raised.value)
