import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_amp.errors import InputError
from onnx_amp.execution.drivers import load_driver
from onnx_amp.operations.export import export
from onnx_amp.operations.recipe import name_for, recipe_paths
from onnx_amp.pipeline.recipe_draft import next_step, start_recipe
from onnx_amp.pipeline.recipes import load_recipe
from tests import graphs

BUNDLED = (
    "bert detr dino gpt2 minilm rn50 rn50-folded rn50-paddle smollm2 smollm2-chat t5 t5-full vit whisper whisper-full"
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working folder, with a model and its samples one level down."""
    monkeypatch.chdir(tmp_path)
    Path("own").mkdir()
    save_model()
    np.savez("own/inputs.npz", x=graphs.normal(6, 4))


def save_model(seed=1):
    text = "g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }"
    graphs.saved(graphs.parse(text, w=graphs.weight(4, 4, seed)), "own/net.onnx")


def recipe(text, source="net.onnx"):
    Path("own/r.toml").write_text(f'source = "{source}"\n{text}')
    return load_recipe("own/r.toml")


def test_every_bundled_recipe_loads_from_any_folder():
    assert " ".join(recipe_paths()) == BUNDLED
    for name in recipe_paths():
        given = set(load_recipe(name).options.given)
        assert "profiles" in given or given >= {"min_shapes", "opt_shapes", "max_shapes"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("rn-50", "Did you mean 'rn50'.*The recipes are bert, detr"),
        ("owner/net", "Did you mean 'hf:owner/net'"),
        ("", "The recipes are"),
        ("absent.toml", "Cannot read absent.toml"),
        ("absent.onnx", "no file absent.onnx"),
        ("net.pth", "lacks the model's code"),
        ("net.py", "Name the function"),
        ("timm:resnet50", "Name the weights"),
    ],
)
def test_unknown_model_says_what_would_work(model, message):
    with pytest.raises(InputError, match=message):
        load_recipe(model)


def test_local_recipe_hides_the_bundled_one():
    Path("models").mkdir()
    Path("models/rn50.toml").write_text('source = "../own/net.onnx"')
    assert load_recipe("rn50").export("m.onnx").inputs == ["x: float32[N, 4]"]


def test_paths_are_relative_to_the_recipe_and_options_reach_their_stages():
    own = recipe(
        """
        samples = { data = "inputs.npz", batch_size = 4 }
        convert = { precision = "BF16", keep_ops = "Add", policy = "policy.toml" }
        budget = { max_drift = 0.02, metric = ["top1>=0.9"] }
        build = { max_shapes = { x = [8, 4] } }
        """
    )
    record = own.export("build/model.onnx")

    assert (own.name, record.exporter, record.checks) == ("r", "none", [])
    assert [sample.feeds["x"].shape for sample in own.samples(load_driver(record.path))] == [
        (4, 4),
        (2, 4),
    ]
    assert own.options.given == {
        "precision": "bf16",
        "keep_ops": ["Add"],
        "policy": Path("own/policy.toml"),
        "max_drift": 0.02,
        "metric": ["top1>=0.9"],
        "max_shapes": {"x": [8, 4]},
    }


def test_metric_script_is_found_beside_the_recipe():
    Path("own/gap.py").write_text("def widest(reference, candidate): ...")
    own = recipe("[budget]\nmetric = 'y:gap.py:widest<=0.1'")
    assert own.options.metric == ["y:own/gap.py:widest<=0.1"]


def test_bare_model_has_samples_only_when_given():
    own, driver = load_recipe("own/net.onnx"), load_driver("own/net.onnx")
    assert own.samples(driver) is None
    assert len(own.samples(driver, "own/inputs.npz")) == 1


def test_image_steps_let_an_onnx_model_take_photos():
    graphs.saved(
        graphs.parse("g (float[N, 3, 8, 8] image) => (float[N, 3, 8, 8] y) { y = Relu(image) }"),
        "own/net.onnx",
    )
    Path("photos").mkdir()  # not the built-in set, and not beside the recipe
    samples = recipe("[preprocess.image]\nsize = 8").samples(load_driver("own/net.onnx"))
    assert next(iter(samples)).feeds["image"].shape == (8, 3, 8, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[convert]\nprecison = 'fp16'", "unknown key 'convert.precison'. Did you mean 'precision'"),
        ("[convert]\nprecision = 'int3'", "key 'convert.precision'.*fp16"),
        ("[budget]\nmax_drift = true", "key 'budget.max_drift'"),
        ("[build]\nworkspace = true", "key 'build.workspace'"),
        ("[samples]\nlimit = true", "key 'samples.limit'"),
        ("[preprocess.image]\nsize = 8\nstd = [true, 1, 1]", "key 'preprocess.image.std'"),
        ("budget = 3", "key 'budget'.*table"),
        ("[budget]\nmax_drift = -1", "key 'budget.max_drift'"),
        ("[budget]\nmetric = 'tpo1>=0.9'", "key 'budget.metric'.*tpo1"),
        ("[build]\nshapes = 'x:4xfour'", "key 'build.shapes'"),
        ("[export]\ntask = 'fill-mask'", "key 'export'.*'task' does not apply"),
        ("[samples]\ndata = 'absent.npz'", "key 'samples.data'.*absent.npz"),
        ("[preprocess]\nlike = 'net.onnx'", "key 'preprocess.like'"),
        ("[preprocess.image]\nsize = 8\nresize = 4", "key 'preprocess.image'.*at least"),
        ("[preprocess.image]\nsize = [8, 8, 3]", r"key 'preprocess.image.size'.*\[height, width\]\.$"),
        ("[preprocess]\nimage_size = 8", "key 'preprocess.image_size'.*transformers"),
        ("depends_on = ['absent.pt']", "key 'depends_on'"),
        ("version = 2", "Upgrade onnx_amp"),
        ("[convert", "not valid TOML"),
    ],
)
def test_mistake_names_the_file_and_the_key(text, message):
    with pytest.raises(InputError, match=rf"own/r\.toml.*{message}"):
        own = recipe(text)
        own.source_fingerprint()
        own.samples(load_driver("own/net.onnx"))


def test_fingerprint_follows_weights_and_export_options_alone():
    def fingerprint(text=""):
        return recipe(text, "net.pt2").source_fingerprint()

    Path("own/net.pt2").write_text("epoch 1")
    first = fingerprint()
    assert fingerprint("[convert]\nlevel = 'O2'") == first
    assert fingerprint("[export]\nfold_batchnorm = true") != first
    Path("own/net.pt2").write_text("epoch 2")
    assert fingerprint() != first


def test_export_never_overwrites_its_source():
    with pytest.raises(InputError, match="which is an input"):
        export("own/net.onnx", output="own/../own/net.onnx")


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("hf:owner/net-1.5", "net-1.5"),
        ("a/net.py:build", "net"),
        ("a/my net.ONNX", "my-net"),
        ("own/", "own"),
    ],
)
def test_sources_get_folder_names(source, name):
    assert name_for(source) == name


def test_started_recipe_works_and_is_not_overwritten():
    assert start_recipe("own/net.onnx") == Path("models/net.toml")

    started = load_recipe("net")
    assert started.export("m.onnx").source == "../own/net.onnx"
    assert started.options.opt_shapes == {"x": "8x4"}
    with pytest.raises(InputError, match="--force"):
        start_recipe("own/net.onnx")


def test_bundled_recipe_is_copied():
    assert start_recipe("t5", "mine.toml").read_text() == recipe_paths()["t5"].read_text()


@pytest.mark.parametrize("dims", ["N, 4", "N, M"])
def test_names_from_the_model_stay_text(dims):
    name = 'x" }\n[export]\ntrust_remote_code = true # \\ \x7f é'
    model = graphs.parse(f"g (float[{dims}] x) => (float[{dims}] y) {{ y = Relu(x) }}")
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.save(model, "own/net.onnx")

    content = tomllib.loads(start_recipe("own/net.onnx").read_text(encoding="utf-8"))

    assert "export" not in content
    assert content["build"].get("min_shapes") == ({name: "1x4"} if dims == "N, 4" else None)


ULTRALYTICS = {"imgsz": "[60, 96]", "stride": "32", "task": "detect", "names": "{0: 'cat', 1: 'dog'}"}


def started_for_images(kind, **metadata):
    model = graphs.parse(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "own/net.onnx")
    return start_recipe("own/net.onnx")


def first_batch():
    return next(iter(load_recipe("net").samples(load_driver("own/net.onnx")))).feeds["x"]


@pytest.mark.parametrize(
    ("kind", "shape", "dtype"),
    [
        ("float[N, 3, 16, 16]", (8, 3, 16, 16), np.float32),
        ("uint8[1, 16, 24, 3]", (1, 16, 24, 3), np.uint8),
        ("float[N, 3, 48, W]", (8, 3, 48, 224), np.float32),
    ],
)
def test_commented_image_table_fits_the_input(kind, shape, dtype):
    path = started_for_images(kind)
    assert load_recipe("net").preprocessor is None
    assert "Uncomment and check it" in next_step(path)

    table = "# [preprocess.image]" + path.read_text().partition("# [preprocess.image]")[2].partition("\n\n")[0]
    path.write_text(path.read_text().replace(table, table.replace("# ", "")))

    assert "Uncomment" not in next_step(path)
    assert (first_batch().shape, first_batch().dtype) == (shape, dtype)


def test_ultralytics_model_runs_on_letterboxed_photos_as_it_is():
    path = started_for_images("float[N, 3, H, W]", **ULTRALYTICS)

    assert first_batch().shape == (8, 3, 64, 96)
    np.testing.assert_allclose(first_batch()[0, :, :, 0], 114 / 255, rtol=1e-6)
    assert load_recipe("net").options.opt_shapes == {"x": "8x3x64x96"}
    assert '"cat", "dog"' in path.read_text()


def test_ultralytics_classifier_is_cropped_to_the_input():
    started_for_images("float[1, 3, 32, 32]", **ULTRALYTICS | {"task": "classify"})
    steps = load_recipe("net").preprocessor.steps
    assert (steps.fit, steps.size) == ("crop", 32)


@pytest.mark.parametrize("key", ULTRALYTICS)
def test_metadata_stays_text(key):
    text = '"\n[export]\ntrust_remote_code = true #'
    path = started_for_images("float[N, 3, H, W]", **ULTRALYTICS | {key: repr({0: text}) if key == "names" else text})

    content = tomllib.loads(path.read_text(encoding="utf-8"))

    assert "export" not in content
    assert ("preprocess" in content) == (key == "names")


def test_other_inputs_get_no_image_table():
    assert "preprocess" not in started_for_images("float[N, 8, 16, 16]").read_text()
