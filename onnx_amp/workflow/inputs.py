"""The files behind a command's arguments, which nothing that it writes may replace.

An argument that cannot be read stands for itself alone: the command says what is wrong with it.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from onnx_amp.errors import OnnxAmpError
from onnx_amp.files import StrPath
from onnx_amp.graph.load import model_files
from onnx_amp.runtimes.tensorrt.manifest import is_engine, manifest_path

_FUNCTION = re.compile(r"(?<=\.py):\w+$")
METRIC_SCRIPT = re.compile(r"[^:,\s][^:,]*\.py(?=:\w)")


def of_models(*models: StrPath | None) -> Iterator[Path]:
    """ONNX models with their external data, and engines with their manifests."""
    for model in filter(None, models):
        yield Path(model)
        with suppress(OnnxAmpError):
            yield from [manifest_path(model)] if is_engine(model) else model_files(model)


def of_data(data: object) -> Iterator[Path]:
    """A file, a folder, or the script in `file.py:function`."""
    if isinstance(data, str | os.PathLike) and os.fspath(data):
        yield Path(os.path.expanduser(_FUNCTION.sub("", os.fspath(data))))  # noqa: PTH111 - Path's can raise


def of_metrics(metrics: object) -> Iterator[Path]:
    for spec in metrics if isinstance(metrics, list | tuple) else [metrics]:
        if isinstance(spec, str):
            yield from map(Path, METRIC_SCRIPT.findall(spec))


def of_source(source: StrPath) -> Iterator[Path]:
    """All that a recipe, or any source that `export` takes, leads to."""
    from onnx_amp.workflow.recipe_file import find_recipe  # most commands need no exporter

    yield from of_data(source)
    with suppress(OnnxAmpError):
        recipe = find_recipe(source)
        content = recipe.content
        named = content.source, content.samples.data, content.convert.policy, content.convert.plan
        for_build = content.build.timing_cache, *(content.build.plugins or ())
        paths = [path for text in (*named, *for_build) for path in of_data(text)]
        yield from (recipe.folder / path for path in (*paths, *of_metrics(content.budget.metric)))
        yield from filter(None, [recipe.path])
        yield from recipe.source().files()
        yield from recipe.dependencies()
