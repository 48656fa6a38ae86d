import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

from onnx_amp.errors import InputError
from onnx_amp.samples.sources import open_samples
from tests.samples.inputs import SUMMARY, Summariser, feeds_of, labels_of, spec

CLASSES = ("tench, Tinca tinca", "tabby cat", "crane", "crane", "dog")


def paint(folder, *names):
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (shade, shade, shade)).save(folder / name)
    return folder


def opened(data, preprocessor=None, **options):
    return open_samples(data, SUMMARY, preprocessor=preprocessor or Summariser(class_names=CLASSES), **options)


def test_any_image_becomes_upright_rgb(tmp_path):
    Image.new("L", (4, 4), 100).save(tmp_path / "1.JPG")
    Image.new("RGBA", (4, 4), (100, 100, 100, 255)).save(tmp_path / "2.png")
    Image.new("L", (4, 4), 100).convert("P").save(tmp_path / "3.gif")
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save(tmp_path / "4.png")
    sideways = Image.Exif()
    sideways[0x0112] = 6
    Image.new("L", (8, 4), 100).save(tmp_path / "5.jpeg", exif=sideways)
    (tmp_path / "notes.txt").write_text("stray")
    preprocessor = Summariser()
    samples = opened(tmp_path, preprocessor)
    assert feeds_of(samples)[0].tolist() == [[100] * 3] * 5
    assert preprocessor.seen[4].size == (4, 8)
    assert "notes.txt" in samples.notes[0]


def test_a_fixed_batch_is_filled(tmp_path):
    paint(tmp_path, "a.png", "b.png", "c.png")
    _, last = open_samples(tmp_path, [spec("x", 2, 3)], preprocessor=Summariser())
    assert (last.feeds["x"][:, 0].tolist(), last.items, last.padding) == ([2, 2], ("c.png",), 1)


@pytest.mark.parametrize(
    ("folders", "class_names", "expected"),
    [
        (["Tabby_Cat", "tench"], CLASSES, [1, 0]),
        (["cafe\u0301", "bar"], ("café", "pub", "bar"), [0, 2]),
        (["4", "02"], CLASSES, [4, 2]),
        (["cat", "dog"], ("dog", "cat"), [1, 0]),
        (["n02", "n01"], ("LABEL_0", "LABEL_1"), [1, 0]),
        (["oak", "elm"], CLASSES, ["oak", "elm"]),
        (["val/dog", "val/tench"], CLASSES, [4, 0]),
    ],
)
def test_class_folders_give_labels(tmp_path, folders, class_names, expected):
    names = [f"{folder}/a.png" for folder in folders]
    samples = opened(paint(tmp_path, *names), Summariser(class_names=class_names))
    assert labels_of(samples) == dict(zip(names, expected, strict=True))


def test_a_limit_takes_from_every_class(tmp_path):
    paint(tmp_path, "0/a.png", "0/b.png", "0/c.png", "1/a.png", "1/b.png")
    assert labels_of(opened(tmp_path, limit=2)) == {"0/a.png": 0, "1/a.png": 1}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("file,label\na.png,4\nb é.png,0\nc.png,1\n", "utf-8"),
        ("File;Label\r\na.png;4\r\nb é.png;0\r\nc.png;1\r\n;\r\n", "utf-8-sig"),
        ("file\tlabel\na.png\t4\nb é.png\t0\nc.png\t1", "utf-16"),
        ("sep=;\nfile;label\na.png;4,0\nb é.png;0,0\nc.png;1,0", "cp1252"),
        ("a.png,4\nb é.png,0\nc.png,1", "utf-8"),
        ('a.png 4.000000e+00\n"b é.png" 0\nc.png 1', "utf-8"),
        ('My photos, 2024\n\n"class", "image"\n4, "a.png"\n\n0, "b é.png"\n1, "c.png"\nTotal,3', "utf-8"),
        (",path,size,label\n0,C:\\data\\A.PNG,9,4.0\n1,./b e\u0301.png,9,0.0\n2,c,9,1.0", "utf-8"),
        (
            'file,label\n# checked\na.png,Dog\nb é.png,"tench, Tinca tinca"\nc.png,tabby_cat\na.png,Dog',
            "utf-8",
        ),
    ],
)
def test_labels_csv_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (paint(tmp_path, "a.png", "b é.png", "c.png") / "labels.csv").write_bytes(text.encode(encoding))
    expected = {"a.png": 4, "b é.png": 0, "c.png": 1}
    assert labels_of(opened(tmp_path)) == labels_of(opened(tmp_path / "labels.csv")) == expected


def test_labels_are_not_taken_for_numbered_files(tmp_path):
    (paint(tmp_path, "0.png", "1.png") / "labels.csv").write_text("1,0.png\n0,1.png")
    assert labels_of(opened(tmp_path)) == {"0.png": 1, "1.png": 0}


def test_files_are_in_the_column_that_names_the_most(tmp_path):
    (paint(tmp_path, "0.png", "1.png", "2.png") / "labels.csv").write_text("Export 1\n1;0\n1;1\n0;2")
    assert labels_of(opened(tmp_path)) == {"0.png": 1, "1.png": 1, "2.png": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gone.png,1\na.png,1", "line 1: no file in its folder is named 'gone.png'"),
        ("file,label\na.png,1\nb.png,", "line 3: b.png has no label"),
        ("a.png,1\na.png,2", "labelled '2' here and '1' earlier"),
        ("a.png,1\nb.png,5", "label 5, and the model's classes are 0 to 4"),
        ("a.png,1\nb.png,2\nc.png,2.5", "not '2.5'"),
        ("a.png,1\nb.png,about 0", "not 'about 0'"),
        ("a.png;1.000\nb.png;2", "not '1.000'"),
        ("a.png,1.5\nb.png,2.5", "whole numbers, not '1.5'"),
        ("a.png,dog\nb.png,tench\nc.png,crane", "'crane' is not the name of exactly one"),
        ("file,label\na.png,tench, Tinca tinca", "more cells than the header"),
        ("a.png,1,2\nb.png,3,4", "which column holds the labels"),
        ("", "no row with a label"),
    ],
)
def test_a_mistake_in_labels_csv_is_named(tmp_path, text, message):
    (paint(tmp_path, "a.png", "b.png", "c.png") / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        opened(tmp_path)


def test_images_that_the_table_leaves_out_are_noted(tmp_path):
    (paint(tmp_path, "a.png", "b.png") / "labels.csv").write_text("a.png,1")
    samples = opened(tmp_path)
    assert labels_of(samples) == {"a.png": 1}
    assert "b.png" in samples.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        ("texts.txt", '\ufeffCafé, "two"\r\n\r\n  Three; four \r\n', None),
        ("texts.csv", 'text\n"Café, ""two"""\nThree; four', None),
        ("texts.csv", 'label;Text\n1;"Café, ""two"""\n0;"Three; four"', [1, 0]),
        ("texts.tsv", 'sentence\tlabel\nCafé, "two"\t1\nThree; four\t0', [1, 0]),
        (
            "texts.jsonl",
            '{"text": "Café, \\"two\\"", "label": 1}\n{"text": "Three; four", "label": 0}',
            [1, 0],
        ),
    ],
)
def test_texts_come_from_lines_rows_or_json(tmp_path, name, content, labels):
    (tmp_path / name).write_bytes(content.encode())
    preprocessor = Summariser("text")
    [sample] = opened(tmp_path / name, preprocessor)
    assert preprocessor.seen == ['Café, "two"', "Three; four"]
    assert (None if sample.labels is None else sample.labels.tolist()) == labels


def test_a_sound_becomes_mono_at_the_models_rate(tmp_path):
    tone = 0.5 * np.sin(np.arange(44_100) / 20)
    wavfile.write(tmp_path / "stereo.wav", 44_100, (np.stack([tone, tone], 1) * 2**15).astype(np.int16))
    wavfile.write(tmp_path / "bytes.wav", 44_100, np.round(tone * 128 + 128).astype(np.uint8))
    [feed] = feeds_of(opened(tmp_path, Summariser("audio")))
    np.testing.assert_allclose(feed, [[16_000, -0.5, 0.5]] * 2, atol=0.01)


def test_the_fingerprint_needs_no_preprocessing_and_follows_all_that_matters(tmp_path):
    preprocessor = Summariser()
    table = paint(tmp_path, "a.png") / "labels.csv"
    table.write_text("a.png,1")
    prints = [opened(tmp_path, preprocessor).fingerprint(), opened(tmp_path, preprocessor).fingerprint()]
    table.write_text("a.png,2")
    prints.append(opened(tmp_path, preprocessor).fingerprint())
    paint(tmp_path, ".hidden.png", "a.png")
    prints.append(opened(tmp_path, preprocessor).fingerprint())
    prints.append(opened(tmp_path, Summariser(fingerprint="other")).fingerprint())
    assert prints[0] == prints[1]
    assert len(set(prints)) == 4
    assert not preprocessor.seen


def test_media_that_cannot_be_used_is_explained(tmp_path):
    (tmp_path / "broken.jpg").write_text("not a picture")
    with pytest.raises(InputError, match=r"Cannot read the image .*broken\.jpg"):
        list(opened(tmp_path))
    with pytest.raises(InputError, match="holds images, and the model takes texts"):
        opened(tmp_path, Summariser("text"))
    with pytest.raises(InputError, match="Make a recipe"):
        open_samples(tmp_path, SUMMARY)


def test_a_path_does_not_match_a_namesake_in_another_folder(tmp_path):
    (paint(tmp_path, "val/1.png", "val/2.png") / "labels.csv").write_text("/data/val/2.png,0\ntrain/1.png,1")
    with pytest.raises(InputError, match=r"line 2: no file in its folder is named 'train/1\.png'"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\nHello, world\nContent, not form\nBye", ["Hello, world", "Content, not form", "Bye"]),
        ("label;text\n0;Hello\n1;Good, review, bad\n0;Bye", ["Bye", "Good, review, bad", "Hello"]),
        ("Review\ntext,label\nHello,0", ["Hello"]),
    ],
)
def test_a_text_is_not_taken_for_the_header(tmp_path, content, texts):
    (tmp_path / "texts.csv").write_text(content)
    preprocessor = Summariser("text")
    list(opened(tmp_path / "texts.csv", preprocessor))
    assert sorted(preprocessor.seen) == sorted(texts)


def test_labels_that_some_texts_lack_are_noted(tmp_path):
    (tmp_path / "texts.jsonl").write_text('{"text": "a", "label": "oak"}\n{"text": "b", "label": null}')
    samples = opened(tmp_path / "texts.jsonl", Summariser("text"))
    assert [sample.labels for sample in samples] == [None]
    assert "none for texts.jsonl:2" in samples.notes[0]
