import itertools
import json
import pickle
import tempfile
import tracemalloc

import numpy as np
import onnx
import pytest
from polygraphy.json import save_json, to_json

from onnx_amp.errors import InputError
from onnx_amp.samples import json_files
from onnx_amp.samples.sources import open_samples
from tests.samples.inputs import feeds_of, ramp, spec

INPUTS = [spec("x", 1, "length"), spec("x/mask", 1, "length", dtype="int64")]
FEEDS = [{"x": ramp(1, n) + n, "x/mask": ramp(1, n, dtype="int64")} for n in range(11)]


def npz_folder(folder):
    for index, feeds in enumerate(FEEDS):
        np.savez(folder / f"sample{index}.npz", **feeds)
    return folder


def npy_by_prefix(folder):
    for index, feeds in enumerate(FEEDS):
        np.save(folder / f"{index}_x.npy", feeds["x"])
        np.save(folder / f"{index}_x_mask.npy", feeds["x/mask"])
    return folder


def npy_by_subfolder(folder):
    for index, feeds in enumerate(FEEDS):
        (folder / str(index)).mkdir()
        np.save(folder / f"{index}/x.npy", feeds["x"])
        np.save(folder / f"{index}/x_mask.npy", feeds["x/mask"])
    return folder


def polygraphy_file(folder):
    save_json(FEEDS, str(folder / "inputs.json"))
    return folder / "inputs.json"


def polygraphy_folder(folder):
    for index, feeds in enumerate(FEEDS):
        save_json(feeds, str(folder / f"{index:010}.json"))
    return folder


def plain_json(folder):
    lists = [{name: array.tolist() for name, array in feeds.items()} for feeds in FEEDS]
    (folder / "inputs.json").write_text(json.dumps(lists), encoding="utf-8-sig")
    return folder / "inputs.json"


def json_lines(folder):
    (folder / "inputs.jsonl").write_text("\r\n\r\n".join(map(one_line, FEEDS)), encoding="utf-8-sig")
    return folder / "inputs.jsonl"


def one_line(feeds):
    return json.dumps(json.loads(to_json(feeds)))


def onnx_test_data(folder):
    for index, feeds in enumerate(FEEDS):
        (case := folder / f"test_data_set_{index}").mkdir()
        for position, array in enumerate(feeds.values()):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), case / f"input_{position}.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(ramp(2)), case / "output_0.pb")
    return folder


def script(folder):
    (folder / "neighbour_of_loader.py").write_text("COUNT = 11")
    (folder / "loader.py").write_text(
        "import numpy as np\n"
        "def load_data():\n"
        "    from neighbour_of_loader import COUNT\n"
        "    for n in range(COUNT):\n"
        "        yield {'x': np.arange(n)[None] + float(n), 'x/mask': np.arange(n)[None]}\n"
    )
    return str(folder / "loader.py")


@pytest.mark.parametrize(
    "write",
    [
        *(npz_folder, npy_by_prefix, npy_by_subfolder, polygraphy_file, polygraphy_folder, plain_json),
        *(json_lines, onnx_test_data, script),
        pytest.param(lambda folder: iter(FEEDS), id="iterator"),
        pytest.param(lambda folder: lambda: FEEDS, id="function"),
        pytest.param(lambda folder: [tuple(feeds.values()) for feeds in FEEDS], id="tuples"),
    ],
)
def test_every_form_gives_the_same_samples(tmp_path, write):
    samples = open_samples(write(tmp_path), INPUTS)
    for sample, expected in zip(samples, FEEDS, strict=True):
        assert sample.feeds.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_array_equal(sample.feeds[name], array, strict=True)
    assert samples.fingerprint() == open_samples(FEEDS, INPUTS).fingerprint()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_rows_are_read_from_the_middle_of_an_archive(tmp_path, save, order):
    save(tmp_path / "data.npz", labels=np.arange(20), x=np.asarray(ramp(20, 3), order=order))
    [sample] = open_samples(tmp_path / "data.npz", [spec("x", "batch", 3)]).subset([1])
    assert sample.name == "data.npz[8:16]"
    assert (sample.feeds["x"].tolist(), sample.labels.tolist()) == (
        ramp(20, 3)[8:16].tolist(),
        [*range(8, 16)],
    )


def test_a_lone_input_needs_no_name(tmp_path):
    np.save(tmp_path / "cat.npy", ramp(3))
    np.save(tmp_path / "dog.npy", ramp(3) + 1)
    (tmp_path / "notes.md").write_text("stray")
    (tmp_path / "._cat.npy").write_text("left by macOS")
    samples = open_samples(tmp_path, [spec("x", 3)])
    assert [(sample.name, sample.feeds["x"][0]) for sample in samples] == [("cat.npy", 0), ("dog.npy", 1)]
    assert "notes.md" in samples.notes[0]
    np.savez(tmp_path / "unnamed.npz", ramp(3))
    assert feeds_of(open_samples(tmp_path / "unnamed.npz", [spec("x", 3)]))[0].tolist() == [0, 1, 2]


def test_labels_npy_goes_with_the_array_beside_it(tmp_path):
    np.save(tmp_path / "images.npy", ramp(2, 3))
    np.save(tmp_path / "labels.npy", [5, 6])
    [sample] = open_samples(tmp_path, [spec("x", "batch", 3)])
    assert (sample.name, sample.labels.tolist()) == ("images.npy", [5, 6])


def test_a_generator_is_drawn_once_even_if_it_reuses_its_buffer():
    def refill():
        buffer = np.zeros(1)
        for value in itertools.count():
            buffer[0] = value
            yield {"x": buffer}

    samples = open_samples(refill(), [spec("x", 1)], limit=3)
    assert np.ravel(feeds_of(samples)).tolist() == np.ravel(feeds_of(samples)).tolist() == [0, 1, 2]


def test_spooled_samples_have_no_name_to_leave_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    samples = open_samples(iter(FEEDS), INPUTS)
    assert len(list(samples)) == len(FEEDS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", ["stored", "compressed", "generator"])
def test_memory_does_not_grow_with_the_samples(tmp_path, form):
    def peak(rows):
        data = tmp_path / f"{rows}.npz"
        (np.savez if form == "stored" else np.savez_compressed)(data, x=np.ones((rows, 50_000), np.float32))
        if form == "generator":
            data = ({"x": np.ones((8, 50_000), np.float32)} for _ in range(rows // 8))
        tracemalloc.start()
        assert sum(len(sample.feeds["x"]) for sample in open_samples(data, [spec("x", "batch", 50_000)])) == rows
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(240) < 1.2 * peak(24)


def test_the_fingerprint_follows_the_content():
    samples = open_samples(FEEDS, INPUTS)
    changed = open_samples([*FEEDS[:-1], FEEDS[-1] | {"x": ramp(1, 10)}], INPUTS)
    assert len({samples.fingerprint(), changed.fingerprint(), samples.subset([1]).fingerprint()}) == 3
    assert open_samples(samples, INPUTS) is samples


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.pkl", "x.pt", "pickled.npy", "tensors.json"])
def test_nothing_is_unpickled(tmp_path, name):
    objects, path = np.array([LeavesAMark(tmp_path / "mark")]), tmp_path / name
    path.write_bytes(pickle.dumps(objects))
    np.save(tmp_path / "x.npy", objects)
    np.savez(tmp_path / "x.npz", x=objects)
    (tmp_path / "tensors.json").write_text('[{"x": {"tensor": "", "polygraphy_class": "Tensor"}}]')
    with pytest.raises(InputError, match=r"never loaded|not saved by NumPy"):
        open_samples(path, [spec("x", 1)])
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.npz", "", "damaged"),
        ("x.npy", "", "damaged"),
        ("x.json", "[1, 2]", "does not hold inputs"),
        ("x.json", "[]", "no samples"),
        ("x.json", '[{"x": {"array": "AAAA"}}]', "cannot be decoded"),
        ("x.json", '[{"x": [[1], [2, 3]]}]', "not an array"),
        ("x.jsonl", '{"x": [1]}\n{"x": [2', "line 2 is not valid JSON"),
        ("x.jsonl", '{"x": [1]}\n[2]', "does not hold inputs"),
        ("x.jsonl", '{"x": [1], "text": "Hello"}', "Make a recipe"),
        ("input_0.pb", "not a tensor", "as an ONNX tensor"),
        ("x.h5", "", "Use .npz"),
        ("x.txt", "Hello", "Make a recipe"),
        ("x.py", "def load(): pass", "no function 'load_data'. Did you mean 'load'"),
        ("x.py", "def load_data(): pass", "got a NoneType"),
        ("x.py", "def load_data():\n    yield {'x': [1 / 0]}", r"at x.py, line 2: ZeroDivisionError"),
        ("x.py", "def load_data(:", "SyntaxError"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        open_samples(tmp_path / name, [spec("x", 1)])


def test_a_truncated_array_is_refused_before_any_model_runs(tmp_path):
    np.save(path := tmp_path / "x.npy", ramp(100, 1))
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match="cut short"):
        open_samples(path, [spec("x", 1, 1)])


def test_missing_data_is_explained(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'random'"):
        open_samples("randon", INPUTS)
    with pytest.raises(InputError, match="holds no files"):
        open_samples(tmp_path, INPUTS)


def test_saved_outputs_are_not_fed_as_inputs(tmp_path):
    for index in range(2):
        np.save(tmp_path / f"input_{index}.npy", ramp(1, 3))
        np.save(tmp_path / f"output_{index}.npy", -ramp(1, 3))
    samples = open_samples(tmp_path, [spec("input", 1, 3)])
    assert [sample.name for sample in samples] == ["input_0.npy", "input_1.npy"]
    assert "output" in samples.notes[0]


def test_json_lines_are_not_held_in_memory(tmp_path):
    path = tmp_path / "inputs.jsonl"
    path.write_text("\n".join(one_line({"x": ramp(1, 50_000) + index}) for index in range(100)))
    tracemalloc.start()
    firsts = [sample.feeds["x"][0, 0] for sample in open_samples(path, [spec("x", 1, 50_000)])]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert firsts == list(range(100))
    assert peak < path.stat().st_size / 3


def test_a_json_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "_LARGEST_JSON", 1000)
    (path := tmp_path / "x.json").write_text("not JSON " * 200)
    with pytest.raises(InputError, match=r"1\.8 kB.*up to 1\.0 kB\. Save it as a \.jsonl file"):
        open_samples(path, [spec("x", 1)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_json_reads_the_same_in_any_encoding(tmp_path, encoding):
    path, text = tmp_path / "x.json", '[{"x": [1]} ,\n {"x": [22], "note": "é],"},{"x": [3]}\n]\n'
    path.write_text(text, encoding)
    assert [feed.item() for feed in feeds_of(open_samples(path, [spec("x", 1)]))] == [1, 22, 3]
    for broken in text[:-3], text + text:
        path.write_text(broken, encoding)
        with pytest.raises(InputError, match="not valid JSON"):
            open_samples(path, [spec("x", 1)])


def test_what_a_script_prints_stays_off_standard_output(tmp_path, capsys):
    (path := tmp_path / "x.py").write_text("print(1)\ndef load_data():\n    print(2)\n    yield {'x': [0]}")
    open_samples(path, [spec("x", 1)])
    assert capsys.readouterr() == ("", "1\n2\n")
