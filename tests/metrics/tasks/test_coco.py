"""Our mAP is pycocotools', and labels follow their images to the model's input."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from onnx_amp.metrics.tasks.boxes import Boxes
from onnx_amp.metrics.tasks.coco import in_model_classes, mean_average_precision
from onnx_amp.samples.annotations import TrueBoxes
from tests.command_line import onnx_amp
from tests.metrics.tasks.yolo import NAMES, SQUARE, scene, yolo


def random_image(random):
    count = random.integers(0, 8)
    near = random.uniform(0, 200, (count, 2))
    corners, classes = np.hstack([near, near + random.uniform(20, 150, (count, 2))]), random.integers(0, 4, count)
    guesses = np.repeat(corners, 3, axis=0) + random.normal(0, 4, (3 * count, 4))
    labels = np.where(random.random(3 * count) < 0.2, random.integers(0, 5, 3 * count), np.repeat(classes, 3))
    scores = random.random(3 * count)
    truth = TrueBoxes(corners, classes.tolist(), (random.random(count) < 0.15).tolist())
    return truth, Boxes(guesses, scores, labels)[np.argsort(-scores)]


def pycocotools_map(images):
    def entry(image, corners, label, **more):
        box = [*corners[:2], *(corners[2:] - corners[:2])]
        return {"image_id": image, "category_id": int(label), "bbox": box, "area": box[2] * box[3], **more}

    true, found = [], []
    for image, (truth, boxes) in enumerate(images):
        for corners, label, is_crowd in zip(truth.corners, truth.classes, truth.crowds, strict=True):
            true.append(entry(image, corners, label, iscrowd=is_crowd, id=len(true) + 1))
        for corners, label, score in zip(boxes.corners, boxes.classes, boxes.scores, strict=True):
            found.append(entry(image, corners, label, score=score))
    labels = COCO()
    ids = [{"id": number} for number in range(len(images))]
    labels.dataset = {"info": {}, "images": ids, "categories": ids[:5], "annotations": true}
    labels.createIndex()
    evaluation = COCOeval(labels, labels.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


@pytest.mark.parametrize("seed", range(4))
def test_the_map_is_cocoevals_also_when_images_are_drawn_again(seed):
    random = np.random.default_rng(seed)
    images = [random_image(random) for _ in range(20)]
    weighted_map = mean_average_precision(*zip(*images, strict=True))
    assert weighted_map(np.ones(20)) == pytest.approx(pycocotools_map(images), abs=1e-9)
    drawn = random.integers(20, size=20)
    again = pycocotools_map([images[index] for index in drawn])
    assert weighted_map(np.bincount(drawn, minlength=20).astype(float)) == pytest.approx(again, abs=1e-9)


@pytest.mark.parametrize(
    ("names", "count", "expected"),
    [
        ([], 3, [0, 1, 2]),
        ([], 6, [1, 2, 5]),
        (["dog", "Person", "aeroplane"], 3, [1, 2, 0]),
        (["person", "airplane", "dog"], 3, [0, 1, 2]),
        (["dog", "cat"], 2, [0]),
    ],
)
def test_categories_become_the_models_classes(names, count, expected):
    labels = TrueBoxes(np.zeros((3, 4)), [1, 2, 5], [False] * 3, {1: "person", 2: "aeroplane", 5: "dog"})
    assert in_model_classes([labels], names, count)[0].classes == expected


def labelled_photos(folder, form, width, height, scale):
    """Scenes of `width` by `height`, stored `scale` times as wide and as high."""
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    coco = {"images": [], "annotations": [], "categories": [{"id": 2 * n + 1, "name": c} for n, c in enumerate(NAMES)]}
    for seed in range(6):
        pixels, squares = scene(seed, width, height)
        photo = Image.fromarray((255 * pixels).astype(np.uint8))
        photo.resize((int(width * scale[0]), int(height * scale[1]))).save(folder / f"images/{seed}.png")
        coco["images"].append({"id": seed, "file_name": f"{seed}.png"})
        lines = []
        for label, left, top in squares:
            box = np.array([left, top, SQUARE, SQUARE]) * np.tile(scale, 2)
            coco["annotations"].append({"image_id": seed, "category_id": 2 * label + 1, "bbox": box.tolist()})
            x, y = (left + SQUARE / 2) / width, (top + SQUARE / 2) / height
            lines.append(f"{label} {x} {y} {SQUARE / width} {SQUARE / height}\n")
        if form == "yolo":
            (folder / f"labels/{seed}.txt").write_text("".join(lines))
    if form == "coco":
        (folder / "instances.json").write_text(json.dumps(coco))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "fit", "height", "scale"),
    [
        ("coco", "letterbox", 400, (0.5, 0.5)),
        ("yolo", "letterbox", 400, (1.5, 1.5)),
        ("coco", "stretch", 640, (1, 0.5)),
    ],
)
def test_labels_give_both_models_map(tmp_path, form, fit, height, scale):
    labelled_photos(tmp_path / "photos", form, 640, height, scale)
    model = yolo("raw", metadata=True)
    model.metadata_props[1].value = model.metadata_props[1].value.replace("red", "</text><script>")
    onnx.save(model, tmp_path / "model.onnx")
    recipe = f'version = 1\nsource = "model.onnx"\n[preprocess.image]\nsize = 640\nfit = "{fit}"\n'
    (tmp_path / "model.toml").write_text(recipe)
    (tmp_path / "short.toml").write_text('version = 1\nstages = ["export", "convert", "validate"]\n')
    options = ["--data", "photos", "--pipeline", "short.toml", "--no-cache", "--json", "r.json", "--html", "r.html"]
    done = onnx_amp("run", "model.toml", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    figure = json.loads((tmp_path / "r.json").read_text())["validation"]["task"]["metrics"]["map"]
    assert figure["reference"] > 0.7
    assert figure["interval"][0] <= figure["value"] <= figure["interval"][1]
    assert abs(figure["value"]) < 0.05
    page = (tmp_path / "r.html").read_text()
    assert "&lt;/text&gt;&lt;script&gt;" in page
    assert "</text><script>" not in page
