"""Loads a timm ResNet backbone into transformers' own ResNet, which is the same network and needs no torchvision."""

from collections.abc import Iterable
from typing import Any

import transformers

from onnx_amp.errors import InputError
from onnx_amp.text import some

_WIDTHS = {"basic": [64, 128, 256, 512], "bottleneck": [256, 512, 1024, 2048]}
# The keys are timm's names. The weights' shapes would not do, since variants that differ only in a pooling
# or an activation have the same ones.
_RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}
_STAGES = (1, 2, 3, 4)
_FULL_STRIDE = 32
_WEIGHT_PREFIXES = {".model.": ".model.", "._backbone.": "."}
"""Maps the prefix of a timm backbone's weights, in the DETR family and elsewhere, to that of transformers' own."""


def swap_timm_backbone(config: Any) -> dict[str, Any]:
    """Replaces a timm backbone in `config` by transformers' equal, and returns the keywords for `from_pretrained`.

    There are no keywords, and `config` is unchanged, if it has no such backbone.
    """
    timm = getattr(config, "backbone_config", None)
    if timm is None or getattr(timm, "model_type", None) != "timm_backbone":
        return {}
    resnet = _RESNETS.get(str(timm.backbone).partition(".")[0])
    stages = [index % (len(_STAGES) + 1) for index in timm.out_indices]
    # transformers cannot dilate, and its stage 0 is after the stem's pooling where timm's is before it.
    if resnet is None or timm.output_stride not in (None, _FULL_STRIDE) or 0 in stages:
        return {}
    layer_type, depths = resnet
    config.backbone_config = transformers.ResNetConfig(
        num_channels=timm.num_channels,
        layer_type=layer_type,
        depths=depths,
        hidden_sizes=_WIDTHS[layer_type],
        out_indices=stages,
    )
    return {"config": config, "key_mapping": _key_mapping(depths)}


def require_all_weights_loaded(unexpected: Iterable[str]) -> None:
    """Refuses a checkpoint with backbone weights left over, since the two networks then differ after all."""
    if unplaced := sorted(key for key in unexpected if "backbone" in key and not key.endswith("num_batches_tracked")):
        raise InputError(
            f"The backbone is not the ResNet that its config names: it also has {some(unplaced)}. "
            "Export it from Python, or as file.py:function."
        )


def _key_mapping(depths: list[int]) -> dict[str, str]:
    """Returns a pattern for each of timm's layer names, with transformers' name for that layer."""
    layers = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
    for stage, depth in enumerate(depths):
        for block in range(depth):
            old, new = f"layer{stage + 1}.{block}", f"encoder.stages.{stage}.layers.{block}"
            layers[f"{old}.downsample.0"] = f"{new}.shortcut.convolution"
            layers[f"{old}.downsample.1"] = f"{new}.shortcut.normalization"
            for index in range(3):
                layers[f"{old}.conv{index + 1}"] = f"{new}.layer.{index}.convolution"
                layers[f"{old}.bn{index + 1}"] = f"{new}.layer.{index}.normalization"
    return {
        f"{old_prefix}{old}.".replace(".", r"\."): f"{new_prefix}{new}."
        for old_prefix, new_prefix in _WEIGHT_PREFIXES.items()
        for old, new in layers.items()
    }
