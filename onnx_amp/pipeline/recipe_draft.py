"""Starts a recipe from a model: what can be read from it is filled in, and the rest is there to uncomment."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnx_amp.errors import InputError
from onnx_amp.exporters.hub_preprocess import HubPreprocessor
from onnx_amp.exporters.preprocess import Modality
from onnx_amp.files import StrPath, in_home, read_text, real_path
from onnx_amp.graph.interface import TensorSpec, input_specs
from onnx_amp.graph.metadata import About
from onnx_amp.operations.export import export_source
from onnx_amp.operations.guard import protect, source_files
from onnx_amp.operations.recipe import RecipeFile, find_recipe, is_bundled
from onnx_amp.operations.recipe_inputs import DEFAULT_DATA
from onnx_amp.options.scripts import Script
from onnx_amp.outputs.publish import publish_text
from onnx_amp.pipeline.image_draft import ImageDraft, draft_image
from onnx_amp.text import some

_MOST_TOKENS = 512
_BOUNDS = {"min_shapes": (1, 1), "opt_shapes": (8, 64), "max_shapes": (32, _MOST_TOKENS)}
"""A first profile has this batch and this many tokens at each bound."""

_CHOICES = """
[convert]
precision = "fp16"
# keep_ops = ["Resize"]
# keep_nodes = ["head.*"]

[budget]
# max_drift = 1e-2
# metric = ["top1>=0.99"]
"""


def start_recipe(model: StrPath, output: StrPath | None = None, *, force: bool = False) -> Path:
    """Writes a recipe for any source, or a copy of a bundled recipe; by default to models/NAME.toml."""
    recipe = find_recipe(model)
    path = Path("models", f"{recipe.name}.toml") if output is None else Path(output)
    if path.suffix != ".toml":
        raise InputError(f"A recipe's name must end in .toml: {path}.")
    if recipe.path and not is_bundled(recipe.path):
        raise InputError(f"{recipe.path} is a recipe already.")
    protect(reads=source_files(model), writes=[path])
    if path.exists() and not force:
        raise InputError(f"{path} exists. Pass --force to replace it.")
    publish_text(path, read_text(recipe.path) if recipe.path else "\n".join(_recipe_lines(recipe, path.parent)) + "\n")
    return path


def next_step(path: Path) -> str:
    """Says what to do with a recipe that has just been started."""
    first = "Check the recipe"
    if "# [preprocess.image]" in read_text(path):
        first = "Its preprocessing is a guess, so it is in comments. Uncomment and check it"
    return f"{first}, then run: onnx_amp run {shlex.quote(str(path))} --data SAMPLES"


def _recipe_lines(recipe: RecipeFile, folder: Path) -> Iterator[str]:
    source = recipe.source()
    model, _ = export_source(source, recipe.content.source, recipe.content.export, None)
    inputs = [spec for spec in input_specs(model) if not spec.has_default]
    preprocessor = source.preprocessor()
    modality = preprocessor.modality if preprocessor else None
    image = None if preprocessor else draft_image(model, inputs)
    yield "version = 1"
    yield f"source = {_toml_string(_relative_source(folder, recipe.content.source))}"
    if image:
        yield from _image_table(image)
        if image.is_from_metadata:
            modality = "image"
    tokens = _MOST_TOKENS
    if isinstance(preprocessor, HubPreprocessor) and modality == "text":
        limit = preprocessor.for_inputs(inputs).token_limit
        tokens = min(limit or tokens, tokens)
        if tokens != limit:
            yield f"\n[preprocess]\nmax_length = {tokens}  # what [build] allows; the model takes more"
    yield "\n[samples]"
    yield from (f"# takes {_toml_string(str(spec))}" for spec in inputs)
    if classes := About.of(model).classes:
        yield f"# knows {some([_toml_string(name) for name in classes])}"
    if modality:
        yield f'data = "{DEFAULT_DATA[modality]}"  # built in; samples of your own are better evidence'
    else:
        yield '# data = "inputs.npz"  # real inputs, by name; without them the drift is not measured'
    yield _CHOICES
    yield "[build]"
    yield from _shape_range_lines(inputs, modality, image, tokens)


def _image_table(image: ImageDraft) -> Iterator[str]:
    """Yields the [preprocess.image] table.

    A guess stays in comments, since the wrong preprocessing would give a verdict on inputs that the model never sees.
    """
    height, width = image.size
    lines = [
        "[preprocess.image]",
        f"size = {height if height == width else [height, width]}",
        f'fit = "{image.fit}"',
        f'layout = "{image.layout}"',
        f'dtype = "{image.dtype}"',
    ]
    if image.is_from_metadata:
        yield "\n# From the model's Ultralytics metadata."
        yield from lines
        return
    lines.append('channels = "rgb"')
    if image.dtype != "uint8":
        lines += ["range = 1", "mean = [0.0, 0.0, 0.0]", "std = [1.0, 1.0, 1.0]"]
    yield "\n# To run on images, uncomment this table and match it to the model's training."
    yield "# fit: crop cuts out the centre, letterbox pads both sides with the grey `fill` (114), and stretch resizes."
    yield "# For OCR, there are also aspect and pad. Pixels run from 0 to range, before mean and std."
    yield from (f"# {line}" for line in lines)


def _shape_range_lines(
    inputs: Sequence[TensorSpec], modality: Modality | None, image: ImageDraft | None, most_tokens: int
) -> Iterator[str]:
    """Yields the [build] table's range of shapes, in comments if some sizes cannot be guessed."""
    dynamic = {s.name: s.shape for s in inputs if s.shape and not all(isinstance(d, int) for d in s.shape)}
    if not dynamic:
        return
    if image and image.is_from_metadata:
        dynamic = {name: (shape[0], *image.shape) for name, shape in dynamic.items()}
    are_sizes_known = modality == "text" or all(isinstance(d, int) for shape in dynamic.values() for d in shape[1:])
    if not are_sizes_known:
        yield "# Fill in each ?, or leave these out to take the shapes from the samples."
    for key, (batch, tokens) in _BOUNDS.items():
        entries = []
        for name, shape in dynamic.items():
            fill = [batch] + [min(tokens, most_tokens) if are_sizes_known else "?"] * (len(shape) - 1)
            sizes = (dim if isinstance(dim, int) else guess for dim, guess in zip(shape, fill, strict=True))
            entries.append(f'{_toml_string(name)} = "{"x".join(map(str, sizes))}"')
        yield f"{'' if are_sizes_known else '# '}{key} = {{ {', '.join(entries)} }}"


def _relative_source(folder: Path, source: str) -> str:
    """Returns the source with its path relative to the recipe's folder, so that a checkout can move."""
    scheme = next((scheme for scheme in ("hf:", "timm:") if source.startswith(scheme)), "")
    script = Script.parse(source)
    path = script.path if script else in_home(source.removeprefix(scheme))
    if source.startswith("paddle:") or (scheme and not (path / "config.json").is_file()):
        return source
    relative = Path(os.path.relpath(real_path(path.parent) / path.name, real_path(folder))).as_posix()
    return f"{relative}:{script.function}" if script else f"{scheme}{relative}"


def _toml_string(text: str) -> str:
    """Returns a TOML string on one line, so that a name from a model stays text, even in a comment."""
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08X}" for c in text) + '"'
