"""The choices of an export: the same in Python, on the command line and in a recipe."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

Exporter = Literal["auto", "dynamo", "torchscript"]
DynamicAxes = dict[str, dict[int, str]]
"""For each input, the names of its dynamic axes, by index."""

# From opset 23, PyTorch writes the Attention operator, which TensorRT cannot build in FP32 or with an FP32
# softmax. Up to 22 attention stays as MatMul and Softmax, which TensorRT fuses.
OLDEST_OPSET, DEFAULT_OPSET, NEWEST_OPSET = 18, 20, 22


class Table(BaseModel):
    """Base of the tables that users write, in which a misspelt key is a mistake."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class ExportOptions(Table):
    opset: Annotated[int, Field(ge=OLDEST_OPSET, le=NEWEST_OPSET)] = DEFAULT_OPSET
    fold_batchnorm: bool = False
    exporter: Exporter = "auto"
    input_names: list[str] | None = None
    output_names: list[str] | None = None
    dynamic_axes: DynamicAxes | None = None
    """None makes the batch dynamic where the model allows it; empty keeps every shape fixed."""
    task: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    weights: str | None = None
    """For a Paddle architecture: the checkpoint to load into it."""

    def changed(self) -> list[str]:
        """The options that are not at their defaults."""
        return list(self.model_dump(exclude_defaults=True))


class ImageSteps(Table):
    """Resize the short side, crop the centre, scale to [0, 1], normalise; channels first."""

    size: PositiveInt
    resize: PositiveInt | None = None
    """The short side before cropping; `size` by default."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 1.0, 1.0)

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.resize is not None and self.resize < self.size:
            raise ValueError(f"resize ({self.resize}) must be at least size ({self.size})")
        return self
