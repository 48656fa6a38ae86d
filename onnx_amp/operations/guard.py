"""The one guard for all that a command writes: nothing may replace a file that it reads, or another that it writes.

An argument that cannot be read stands for itself alone. The command says what is wrong with it.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from onnx_amp.errors import InputError, OnnxAmpError
from onnx_amp.files import STANDARD_OUTPUT, StrPath, in_home, require_writable, same_file
from onnx_amp.graph.layout import files_in
from onnx_amp.options.scripts import SCRIPT_IN_METRIC, Script
from onnx_amp.options.tables import FileUse, Options
from onnx_amp.outputs.staging import final_path


def protect(
    *options: Options,
    models: Iterable[object] = (),
    reads: Iterable[StrPath] = (),
    writes: Sequence[StrPath] = (),
    reserved: Sequence[StrPath] = (),
) -> None:
    """Refuses, before any work, to write over an input or another output.

    The options say which files they read and write.

    `reserved` are paths that the command may come to need, which no option may take. A staged path stands for
    the one that it will be published under.
    """
    outputs: list[tuple[StrPath, str | None]] = [(path, None) for path in writes]
    for table in options:
        declared = table.declared()
        outputs += [(path, declared[name].replaces) for name, path in _given(table, FileUse.WRITTEN)]
    outputs = [(final_path(Path(path)), replaces) for path, replaces in outputs]
    for index, (path, _) in enumerate(outputs):
        require_writable(path)
        others = [] if Path(path) == STANDARD_OUTPUT else [other for other, _ in outputs[:index]]
        others += reserved if index >= len(writes) else []
        if other := next((other for other in others if same_file(path, other)), None):
            raise InputError(
                f"Writing {path} would overwrite {other}, which is another output of this run. "
                "Give each output a name of its own."
            )

    at_risk = {_identity(path): (path, replaces) for path, replaces in outputs if os.path.isfile(path)}
    if not at_risk:  # so the inputs, which may be a large folder, need not be listed
        return
    inputs = [("", path) for path in (*reads, *(file for model in models for file in _model_files(model)))]
    for name, other in *inputs, *(entry for table in options for entry in _files_read(table)):
        path, replaces = at_risk.get(_identity(other), ("", name))
        if path and replaces != name:
            raise InputError(
                f"Writing {path} would overwrite {other}, which is an input of this run. "
                "Choose another name for the output."
            )


def inputs_among(paths: Iterable[Path], options: Options, reads: Iterable[StrPath]) -> set[Path]:
    """Returns those of the `paths` that the command reads."""
    if not (existing := {path: _identity(path) for path in paths if os.path.isfile(path)}):
        return set()
    inputs = set(map(_identity, (*reads, *(path for _, path in _files_read(options)))))
    return {path for path, identity in existing.items() if identity in inputs}


def source_files(source: StrPath, *, with_written: bool = True) -> Iterator[Path]:
    """Yields every file that a recipe, or any source that `export` takes, leads to. Its timing cache is written."""
    from onnx_amp.operations.recipe import find_recipe, recipe_paths  # most commands need no exporter
    from onnx_amp.samples.sources import sample_files

    text = os.fspath(source)
    path = recipe_paths().get(text, in_home(text))
    yield path
    try:
        recipe = find_recipe(source)
    except OnnxAmpError:  # The command fails on it before it replaces any file of the user's.
        return
    yield from (file for _, file in _files_read(recipe.options))
    if with_written:
        yield from (Path(file) for _, file in _given(recipe.options, FileUse.WRITTEN))
    if recipe.content.samples.data:
        yield from sample_files(recipe.folder / in_home(recipe.content.samples.data))
    if script := Script.parse(recipe.content.source, recipe.folder):
        yield from script.files()
    yield from _model_files(recipe.folder / in_home(recipe.content.source))
    with suppress(OnnxAmpError):
        yield from recipe.source().files()
        yield from recipe.dependencies()
        if like := recipe.content.preprocess.like:
            yield from recipe.source_at("preprocess.like", like).files()


def _given(options: Options, use: FileUse) -> Iterator[tuple[str, StrPath]]:
    """Yields the values of this use that name files, each with its option's name."""
    declared = options.declared()
    for name, value in options.given.items():
        if declared[name].type.use is use:
            for entry in value if use is not FileUse.SAMPLES and isinstance(value, list) else [value]:
                # A dict gives metrics by their specs.
                texts = entry if use is FileUse.METRICS and isinstance(entry, dict) else [entry]
                yield from ((name, text) for text in texts if isinstance(text, str | os.PathLike))


def _files_read(options: Options) -> Iterator[tuple[str, Path]]:
    from onnx_amp.samples.sources import sample_files

    yield from ((name, Path(path)) for name, path in _given(options, FileUse.READ))
    scripts = [
        (name, each) for name, spec in _given(options, FileUse.METRICS) for each in SCRIPT_IN_METRIC.findall(str(spec))
    ]
    for name, data in *_given(options, FileUse.SAMPLES), *scripts:
        yield from ((name, path) for path in sample_files(data))


def _model_files(model: object) -> Iterator[Path]:
    """Yields the files of an ONNX model with its external data, an engine with its manifest, or a folder of either."""
    from onnx_amp.graph.load import model_files
    from onnx_amp.runtimes.tensorrt.manifest import is_engine, manifest_path

    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        yield from (file for each in files_in(Path(model)) for file in _model_files(each))
    if isinstance(model, str | os.PathLike) and os.path.isfile(model):
        yield Path(model)
        with suppress(OnnxAmpError):
            yield from [manifest_path(model)] if is_engine(model) else model_files(model)


def _identity(path: StrPath) -> tuple[int, int] | None:
    """Returns a value that is the same for every spelling of a file, and every link to it."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
