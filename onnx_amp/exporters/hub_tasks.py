"""Reads a transformers model's task from its config, and says which outputs its graph should have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnx_amp.errors import InputError, near_names


@dataclass(frozen=True)
class HubTask:
    name: str
    """The task's name, as the hub spells it."""
    loader: str
    """The transformers class that loads a model for this task."""
    architectures: tuple[str, ...] = ()
    """The endings of the class names, in a config's `architectures`, that imply this task."""
    outputs: tuple[str, ...] = ("logits",)
    any_image_size: bool = False
    """Whether such models are deployed at whichever height and width their processor gives."""


FEATURES = HubTask("feature-extraction", "AutoModel", outputs=("last_hidden_state", "pooler_output"))
DETECTION = HubTask(
    "object-detection",
    "AutoModelForObjectDetection",
    ("ForObjectDetection",),
    ("logits", "pred_boxes"),
    any_image_size=True,
)
SEGMENTATION = HubTask(
    "image-segmentation", "AutoModelForSemanticSegmentation", ("ForSemanticSegmentation",), any_image_size=True
)
SPEECH = HubTask("automatic-speech-recognition", "AutoModelForCTC", ("ForCTC",))
TAGGING = HubTask("token-classification", "AutoModelForTokenClassification", ("ForTokenClassification",))
TEXT_GENERATION = HubTask("text-generation", "AutoModelForCausalLM", ("ForCausalLM", "LMHeadModel"))
TASKS = (
    FEATURES,
    HubTask("image-classification", "AutoModelForImageClassification", ("ForImageClassification", "WithTeacher")),
    HubTask("text-classification", "AutoModelForSequenceClassification", ("ForSequenceClassification",)),
    HubTask("text-ranking", "AutoModelForSequenceClassification"),
    TAGGING,
    HubTask(
        "question-answering",
        "AutoModelForQuestionAnswering",
        ("ForQuestionAnswering",),
        ("start_logits", "end_logits"),
    ),
    TEXT_GENERATION,
    # A masked language model is deployed for its encoder, so its head comes only when asked for.
    HubTask("fill-mask", "AutoModelForMaskedLM"),
    HubTask("audio-classification", "AutoModelForAudioClassification", ("ForAudioClassification",)),
    SPEECH,
    DETECTION,
    SEGMENTATION,
    HubTask(
        "depth-estimation",
        "AutoModelForDepthEstimation",
        ("ForDepthEstimation",),
        ("predicted_depth",),
        any_image_size=True,
    ),
    HubTask(
        "image-to-image",
        "AutoModelForImageToImage",
        ("ForImageSuperResolution",),
        ("reconstruction",),
        any_image_size=True,
    ),
)


def architecture_of(config: Mapping[str, Any]) -> str:
    """Returns the class that saved the checkpoint. It is empty when the config does not say."""
    return str((config.get("architectures") or [""])[0])


def find_task(config: Mapping[str, Any], chosen: str | None) -> HubTask:
    """Returns the `chosen` task, or else the one that the config's architecture implies.

    A model with an unknown head, an encoder-decoder among them, gives its encoder's features.
    """
    by_name = {task.name: task for task in TASKS}
    if chosen in by_name:
        return by_name[chosen]
    if chosen is not None:
        raise InputError(f"Unknown task '{chosen}'.{near_names(chosen, by_name)} Tasks: {', '.join(by_name)}.")
    task = next((task for task in TASKS if architecture_of(config).endswith(task.architectures)), FEATURES)
    # Audio classifiers such as wav2vec 2.0 borrow the text name for their head.
    if task.name == "text-classification" and "conv_kernel" in config:
        return by_name["audio-classification"]
    return task
