"""Detection, segmentation and depth: real transformers architectures with random weights."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional

from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_load import load_model
from onnx_amp.exporters.hub_preprocess import hub_preprocessor
from onnx_amp.exporters.hub_tasks import DETECTION
from onnx_amp.graph.metadata import About
from onnx_amp.operations.export import export
from onnx_amp.pipeline.recipes import load_recipe
from tests.exporters.marks import SIZES, assert_marks_land_where_placed
from tests.exporters.test_hub import SMALL, in_pytorch, run, saved

pytestmark = pytest.mark.slow

LABELS = {"id2label": {1: "dog", 0: "cat"}}
PROCESSORS = {
    "Detr": {"size": {"shortest_edge": 72, "longest_edge": 100}},
    "Segformer": {"size": {"height": 32, "width": 48}},
    "ConvNext": {"size": {"shortest_edge": 48}, "crop_pct": 0.875},
    "CLIP": {"size": {"shortest_edge": 57}, "crop_size": 48},
    "DPT": {"size": {"height": 56, "width": 56}, "keep_aspect_ratio": True, "ensure_multiple_of": 14},
}
BACKBONE = "model.backbone.conv_encoder.model."


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_processor(folder, kind, **changes):
    settings = {"image_processor_type": f"{kind}ImageProcessor", **PROCESSORS[kind], **changes}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def photos():
    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)) for width, height in SIZES]


def detr(kind=hf.DetrForObjectDetection, width=8):
    backbone = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 4, 4, width], depths=[1] * 4, layer_type="basic")
    parts = ("layers", "attention_heads", "ffn_dim")
    sizes = {f"{half}_{part}": 1 for half in ("encoder", "decoder") for part in parts}
    return kind(hf.DetrConfig(backbone_config=backbone, d_model=8, num_queries=5, **sizes, **LABELS)).eval()


def test_detector_takes_any_padded_batch_of_its_processor(tmp_path):
    detector = detr()
    result = export(with_processor(saved(tmp_path, detector), "Detr"))

    record = result.report.export
    assert record.inputs == [
        "pixel_values: float32[batch, 3, height, width]",
        "pixel_mask: int64[batch, height, width]",
    ]
    assert record.outputs == ["logits: float32[batch, 5, 3]", "pred_boxes: float32[batch, 5, 4]"]
    assert (About.of(result.model), record.left_out) == (About("object-detection", ["cat", "dog"]), None)
    feeds = hub_preprocessor(HubFiles(tmp_path))(photos())
    assert not feeds["pixel_mask"].all()
    expected = in_pytorch(detector, feeds)
    for name, actual in run(result.model, feeds).items():
        np.testing.assert_allclose(actual, expected[name], atol=1e-4)


def test_encoder_that_takes_no_image_is_refused_clearly(tmp_path):
    with pytest.raises(InputError, match="cannot be exported alone"):
        export(with_processor(saved(tmp_path, detr(hf.DetrModel)), "Detr"))


def test_segmenter_keeps_the_fixed_size_of_its_processor(tmp_path):
    stage = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1], "mlp_ratios": [1]}
    config = hf.SegformerConfig(num_encoder_blocks=1, decoder_hidden_size=8, **stage, **LABELS)
    result = export(with_processor(saved(tmp_path, hf.SegformerForSemanticSegmentation(config)), "Segformer"))

    assert result.report.export.outputs == ["logits: float32[batch, 2, 8, 12]"]
    assert About.of(result.model) == About("image-segmentation", ["cat", "dog"])


def test_depth_model_takes_a_batch_of_unequal_aspects(tmp_path):
    backbone = hf.Dinov2Config(
        **SMALL | {"num_hidden_layers": 2}, image_size=56, out_indices=[1, 2], reshape_hidden_states=False
    )
    neck = {"reassemble_hidden_size": 8, "reassemble_factors": [2, 1], "neck_hidden_sizes": [4, 4]}
    config = hf.DepthAnythingConfig(backbone_config=backbone, fusion_hidden_size=4, head_hidden_size=4, **neck)
    model = hf.DepthAnythingForDepthEstimation(config).eval()
    for weight in model.parameters():
        torch.nn.init.uniform_(weight, -0.2, 0.4)  # the usual ones leave nothing after the last ReLU
    result = export(with_processor(saved(tmp_path, model), "DPT"))

    feeds = hub_preprocessor(HubFiles(tmp_path))(photos())
    expected = in_pytorch(model, feeds).predicted_depth
    assert expected.std() > 0
    np.testing.assert_allclose(run(result.model, feeds)["predicted_depth"], expected, rtol=1e-3)
    assert About.of(result.model) == About("depth-estimation")


@pytest.mark.parametrize("kind", PROCESSORS)
def test_placements_say_where_a_mark_lands(kind, tmp_path):
    assert_marks_land_where_placed(hub_preprocessor(HubFiles(with_processor(tmp_path, kind))))


def test_placements_follow_padding_on_every_side(tmp_path):
    preprocessor = hub_preprocessor(HubFiles(with_processor(tmp_path, "DPT", do_pad=True, size_divisor=32)))
    assert_marks_land_where_placed(preprocessor)
    assert preprocessor.placements([(64, 64)]) == [(56 / 64, 56 / 64, 4, 4)]


@pytest.mark.parametrize("kind", ["Detr", "CLIP", "DPT"])
def test_recipe_sets_the_size_of_a_processor(kind, tmp_path):
    with_processor(saved(tmp_path, hf.ResNetConfig()), kind)
    (tmp_path / "r.toml").write_text('source = "."\n[preprocess]\nimage_size = [28, 42]')
    resized = load_recipe(tmp_path / "r.toml").preprocessor

    assert resized(photos())["pixel_values"].shape == (3, 3, 28, 42)
    assert resized.placements([(84, 112)]) == [(0.5, 0.25, 0, 0)]
    assert resized.fingerprint != load_recipe(tmp_path).preprocessor.fingerprint


def timm_resnet18():
    """Weights as timm names them, and what they make of an image."""
    weights = {}

    def unit(x, conv, norm, width, kernel, stride):
        weights[f"{conv}.weight"] = kernels = torch.randn(width, x.shape[1], kernel, kernel) / (kernel * width**0.5)
        statistics = {name: torch.rand(width) + 0.5 for name in ("running_mean", "running_var", "weight", "bias")}
        weights.update({f"{norm}.{name}": values for name, values in statistics.items()})
        return functional.batch_norm(functional.conv2d(x, kernels, None, stride, kernel // 2), **statistics)

    image = torch.randn(1, 3, 64, 96)
    x = functional.max_pool2d(unit(image, "conv1", "bn1", 64, 7, 2).relu(), 3, 2, 1)
    for stage, width in enumerate((64, 128, 256, 512), start=1):
        for block in range(2):
            at, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = unit(x, f"{at}.conv1", f"{at}.bn1", width, 3, stride).relu()
            y = unit(y, f"{at}.conv2", f"{at}.bn2", width, 3, 1)
            x = (y + (unit(x, f"{at}.downsample.0", f"{at}.downsample.1", width, 1, 2) if stride == 2 else x)).relu()
    return weights, image, x


def saved_with_timm_backbone(folder, weights, **settings):
    path = saved(folder, detr(width=512)) / "model.safetensors"
    rest = {key: weight for key, weight in load_file(path).items() if "backbone" not in key}
    save_file(rest | {BACKBONE + key: weight for key, weight in weights.items()}, path)
    config = json.loads((folder / "config.json").read_text())
    del config["backbone_config"]
    (folder / "config.json").write_text(json.dumps(config | {"backbone": "resnet18"} | settings))
    return HubFiles(folder)


def test_timm_resnet_backbone_gives_the_same_features_without_timm(tmp_path):
    weights, image, features = timm_resnet18()
    backbone = load_model(saved_with_timm_backbone(tmp_path, weights), DETECTION).model.model.backbone.model
    torch.testing.assert_close(backbone(image).feature_maps[-1], features, rtol=1e-3, atol=1e-3)


def test_every_weight_of_the_backbone_is_accounted_for(tmp_path):
    weights = timm_resnet18()[0]
    extra = weights | {"layer1.0.se.fc1.weight": torch.ones(1)}
    with pytest.raises(InputError, match=r"also has .*se\.fc1"):
        load_model(saved_with_timm_backbone(tmp_path, extra), DETECTION)
    del weights["layer4.1.bn2.running_var"]
    with pytest.raises(InputError, match=r"no weights for .*running_var"):
        load_model(saved_with_timm_backbone(tmp_path, weights), DETECTION)


@pytest.mark.skipif(hf.utils.is_timm_available(), reason="timm is installed")
@pytest.mark.parametrize("settings", [{"backbone": "resnet18d"}, {"dilation": True}])
def test_other_timm_backbones_name_the_extra(settings, tmp_path):
    with pytest.raises(UnavailableError, match=r"onnx_amp\[timm\]"):
        load_model(saved_with_timm_backbone(tmp_path, {}, **settings), DETECTION)
