"""The folder that a run fills. All that it holds belongs to the run that report.json describes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnx_amp.documents import read_json
from onnx_amp.errors import InputError
from onnx_amp.files import StrPath, same_file
from onnx_amp.graph.save import data_path
from onnx_amp.precision import Precision
from onnx_amp.reports.write import Destinations, Format
from onnx_amp.runtimes.tensorrt.manifest import manifest_path
from onnx_amp.workflow.cache import locked
from onnx_amp.workflow.package import is_package, remove_package

_SUFFIXES = {Format.JSON: "json", Format.HTML: "html", Format.JUNIT: "xml", Format.MARKDOWN: "md"}


@dataclass(frozen=True)
class OutFolder:
    path: Path

    @property
    def source(self) -> Path:
        return self.path / "model.onnx"

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def package(self) -> Path:
        return self.path / "triton"

    def model(self, precision: Precision) -> Path:
        return self.path / f"model.{precision}.onnx"

    def engine(self, precision: Precision) -> Path:
        return self.path / f"model.{precision}.engine"

    def report(self, kind: Format = Format.JSON) -> Path:
        return self.path / f"report.{_SUFFIXES[kind]}"

    def earlier_reports(self) -> Destinations:
        listed = self._earlier_files()
        return [(kind, self.report(kind)) for kind in Format if self.report(kind) in listed]

    def refuse_to_overwrite(self, inputs: Iterable[StrPath]) -> None:
        outputs = [*self._artifacts(), *map(self.report, Format)]
        for path in inputs:
            in_package = Path(path).resolve().is_relative_to(self.package.resolve())
            if in_package or any(same_file(path, output) for output in outputs):
                raise InputError(
                    f"{path} is an input of this run, and the outputs in {self.path} would replace it. "
                    "Copy it elsewhere, or choose another --out."
                )

    def refuse_reports(self, wanted: Destinations) -> None:
        """A report may go to its usual name in the folder, but to no other output's."""
        for kind, path in wanted:
            others = [*self._artifacts(), *(self.report(other) for other in Format if other is not kind)]
            if any(same_file(path, other) for other in others):
                raise InputError(f"The {kind} report cannot go to {path}, which is another output of the run.")

    def refuse_foreign_package(self) -> None:
        if self.package.exists() and not is_package(self.package):
            raise InputError(f"{self.package} holds more than an earlier package. Move it, or change --out.")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Runs into one folder take turns."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self.path / ".lock", f"another run that writes to {self.path}"))
            except FileExistsError as error:
                raise InputError(f"Cannot write to {self.path}: it is a file, not a folder.") from error
            except OSError as error:
                raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
            yield

    def clear(self, precision: Precision) -> None:
        """Remove the last run's files and this run's names. The folder may hold the user's files too."""
        self.withdraw(precision)
        self.withdraw_earlier()
        reports = [path for _, path in self.earlier_reports()]
        _remove([self.source, data_path(self.source), self.plan, *reports])

    def withdraw(self, precision: Precision) -> None:
        """Remove what somebody might ship."""
        remove_package(self.package)
        _remove(self._shippable(precision))

    def withdraw_earlier(self) -> None:
        remove_package(self.package)
        listed = self._earlier_files()
        for precision in Precision:
            if self.model(precision) in listed:
                self.withdraw(precision)

    def _shippable(self, precision: Precision) -> list[Path]:
        model, engine = self.model(precision), self.engine(precision)
        return [engine, manifest_path(engine), model, data_path(model)]

    def _artifacts(self) -> list[Path]:
        shippable = (path for precision in Precision for path in self._shippable(precision))
        return [self.source, data_path(self.source), self.plan, *shippable]

    def _earlier_files(self) -> set[Path]:
        """By name, since the folder may have been moved, or reached from elsewhere."""
        try:
            return {self.path / Path(file["path"]).name for file in read_json(self.report())["files"].values()}
        except (InputError, KeyError, TypeError, AttributeError):
            return set()


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"Cannot replace {path}: {error.strerror}.") from error
