"""Defines the options that have a few fixed values. It must stay light enough for `--help` to import."""

from enum import StrEnum
from functools import cached_property
from typing import Self

from onnx_amp.errors import InputError
from onnx_amp.formats.scheme import SCHEMES, Scheme


class Choice(StrEnum):
    """Stands for an option with a few fixed values, which is read the same from flags, files and Python."""

    @classmethod
    def parse(cls, value: object) -> Self:
        for member in cls:
            if isinstance(value, str) and value.casefold() == member.casefold():
                return member
        raise InputError(
            f"Unknown {cls.__name__.lower().removesuffix('name')} {value!r}: choose from {', '.join(cls)}."
        )


class Precision(Choice):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"

    @cached_property
    def largest(self) -> float:
        """Returns the largest finite value."""
        return {"fp32": 3.4028234663852886e38, "fp16": 65504.0, "bf16": 3.3895313892515355e38}[self]

    @cached_property
    def overflow_from(self) -> float:
        """Returns the least value that rounds to infinity: half a step above the largest."""
        return self.largest * (2 - self.step / 2) / (2 - self.step)

    @cached_property
    def smallest_normal(self) -> float:
        """Returns the least normal value. Below it, values lose digits and then become zero."""
        return 2.0**-14 if self is Precision.FP16 else 2.0**-126

    @cached_property
    def smallest(self) -> float:
        """Returns the least value above zero, which is also the step between subnormal numbers."""
        return self.smallest_normal * self.step

    @cached_property
    def faintest_peak(self) -> float:
        """Returns the least peak that suits the type.

        A tensor's typical value is well below its peak, and should still be a normal number.
        """
        return 16 * self.smallest_normal

    @cached_property
    def step(self) -> float:
        """Returns the step from 1 to the next number.

        Rounding changes a normal number by at most half of this share.
        """
        return {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}[self]

    @property
    def default_drift(self) -> float:
        """Returns the relative L2 budget that applies when the user states none."""
        return 5e-2 if self is Precision.BF16 else 1e-2


class PrecisionName(Choice):
    """Names what a conversion aims at: a type for floats, or a scheme for the products with FP16 around them."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    _ignore_ = ["_scheme"]
    for _scheme in SCHEMES:  # Each scheme is a member too. This is how `enum` takes members from a table.
        vars()[_scheme.upper()] = _scheme

    @property
    def scheme(self) -> Scheme | None:
        return SCHEMES.get(self)

    @property
    def floats(self) -> Precision:
        return Precision.FP16 if self.scheme else Precision(self.value)

    @property
    def default_drift(self) -> float:
        return (self.scheme or self.floats).default_drift


class Accumulate(Choice):
    """Says which FP16 products ask for an FP32 accumulator: those that the budget needs, none, or all."""

    AUTO = "auto"
    LOW = "low"
    FP32 = "fp32"


class Level(Choice):
    """Says how much is lowered: the allow list, that and its neighbours, or all that is safe and legal."""

    OD = "OD"
    O1 = "O1"
    O2 = "O2"


class Target(Choice):
    """Names the runtime whose operator support limits the conversion."""

    TENSORRT = "tensorrt"
    ONNXRUNTIME = "onnxruntime"
    BOTH = "both"

    def covers(self, runtime: "Target") -> bool:
        """Returns whether a model for this target must run on the runtime."""
        return self in (runtime, Target.BOTH)

    @property
    def may_sum_in_fp16(self) -> bool:
        """Returns whether the runtime may sum an FP16 product in FP16.

        ONNX Runtime asks cuBLAS and cuDNN for FP32 accumulators. A BF16 product always has one.
        """
        return self.covers(Target.TENSORRT)


class IO(Choice):
    """Says whether floating-point inputs and outputs keep their types or take the chosen precision."""

    KEEP = "keep"
    LOW = "low"


class Runtime(Choice):
    """Says where a candidate runs when it is validated."""

    AUTO = "auto"
    EMULATED = "emulated"
    CUDA = "cuda"
    TENSORRT = "tensorrt"


class Flavor(Choice):
    AUTO = "auto"
    TENSORRT = "tensorrt"
    RTX = "rtx"

    @property
    def product(self) -> str:
        return "TensorRT-RTX" if self is Flavor.RTX else "TensorRT"

    @property
    def module(self) -> str:
        return "tensorrt_rtx" if self is Flavor.RTX else "tensorrt"


class Compatibility(Choice):
    """Says which GPUs, beyond the one that builds it, an ordinary TensorRT engine must run on."""

    NONE = "none"
    AMPERE_PLUS = "ampere+"
    SAME_COMPUTE_CAPABILITY = "same-compute-capability"


class Exporter(Choice):
    """Says which of PyTorch's exporters is used."""

    AUTO = "auto"
    DYNAMO = "dynamo"
    TORCHSCRIPT = "torchscript"


class TaskName(Choice):
    """Names a model's task as the hub does. In 16 bits, those from `none` on are judged element by element."""

    DETECTION = "object-detection"
    SEGMENTATION = "image-segmentation"
    SPEECH = "automatic-speech-recognition"
    OCR = "image-to-text"
    SIMILARITY = "sentence-similarity"
    FEATURES = "feature-extraction"
    IMAGE_FEATURES = "image-feature-extraction"
    RANKING = "text-ranking"
    QUESTION_ANSWERING = "question-answering"
    TOKEN_CLASSIFICATION = "token-classification"
    IMAGE_TO_IMAGE = "image-to-image"
    NONE = "none"
    AUDIO_CLASSIFICATION = "audio-classification"
    DEPTH = "depth-estimation"
    FILL_MASK = "fill-mask"
    IMAGE_CLASSIFICATION = "image-classification"
    TEXT_CLASSIFICATION = "text-classification"
    TEXT_GENERATION = "text-generation"
