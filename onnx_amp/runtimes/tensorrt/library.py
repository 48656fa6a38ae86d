"""Chooses the flavour of TensorRT, binds Polygraphy to it, and listens to what it logs."""

import importlib.util
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from onnx_amp.errors import UnavailableError, import_extra, installed_versions
from onnx_amp.options.choices import Flavor
from onnx_amp.runtimes import devices
from onnx_amp.runtimes.results import Gpu

_OLDEST_TENSORRT = 10
_LAST_FOR_VOLTA = 10, 4


@dataclass
class Log:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    """Holds the listing of kernels and the memory totals. The rest of a verbose log is large, and dropped."""
    aloud: bool = False


@dataclass(frozen=True)
class Release:
    """Holds what is known of an installed TensorRT in a process that has not loaded it."""

    flavor: Flavor
    version: str
    rtx_targets: list[str]
    """Lists the compute capabilities that TensorRT-RTX has code for, such as "8.9"."""

    @property
    def name(self) -> str:
        return f"{self.flavor.product} {self.version}"

    def runs_on(self, gpu: Gpu) -> bool:
        return self.flavor is not Flavor.RTX or gpu.capability in self.rtx_targets


@dataclass(frozen=True)
class Library(Release):
    """Holds TensorRT's module, Polygraphy's loaders for it, and the one logger that a process may have."""

    trt: Any
    loaders: Any
    logger: Any

    @contextmanager
    def listening(self, *, aloud: bool = False) -> Iterator[Log]:
        """Collects TensorRT's messages while the block runs. `aloud` prints its errors too, so they outlive a crash."""
        outer, self.logger.heard = self.logger.heard, Log(aloud=aloud)
        try:
            with _quiet_polygraphy():
                yield self.logger.heard
        finally:
            self.logger.heard = outer


def installed(flavor: Flavor) -> bool:
    return importlib.util.find_spec(flavor.module) is not None


def choose(wanted: Flavor = Flavor.AUTO) -> Flavor:
    """Chooses ordinary TensorRT where it is installed and can use the GPU, and otherwise RTX, which needs none."""
    if wanted is Flavor.AUTO:
        if installed(Flavor.RTX) and (not installed(Flavor.TENSORRT) or gpu_obstacle(Flavor.TENSORRT)):
            return Flavor.RTX
        if not installed(Flavor.TENSORRT):
            raise UnavailableError(
                "TensorRT is not installed. Install onnx_amp[tensorrt] on a machine with a GPU, "
                "or onnx_amp[rtx], which builds engines with none."
            )
        wanted = Flavor.TENSORRT
    if not installed(wanted):
        raise UnavailableError(f"{wanted.product} is not installed. Install the extra: onnx_amp[{wanted}].")
    if wanted is Flavor.TENSORRT and (reason := gpu_obstacle(wanted)):
        raise UnavailableError(
            f"TensorRT needs a GPU even to build, and {reason}. "
            "TensorRT-RTX builds with none: install onnx_amp[rtx] and use --flavor rtx."
        )
    return wanted


def gpu_obstacle(flavor: Flavor) -> str | None:
    """Returns why this flavour cannot use this machine's GPU, as far as can be told without loading it."""
    if reason := devices.why_no_gpu():
        return reason
    if (gpu := devices.gpus()[0]).compute_capability < (least := _least_capability(flavor)):
        return (
            f"{gpu.name} has compute capability {gpu.capability}, below the {least[0]}.{least[1]} that "
            f"{flavor.product} needs. Choose a newer GPU with CUDA_VISIBLE_DEVICES, or validate with --runtime cuda"
        )
    # A system's own TensorRT does not say which CUDA it is for. Its log does, if the driver is too old.
    packages = {f"{flavor.module}_cu{cuda}_bindings": cuda for cuda in devices.LEAST_DRIVERS}
    cuda = min((packages[name] for name in installed_versions(packages)), default=None)
    return devices.old_driver(flavor.product, cuda, cuda_12_remedy(flavor))


def cuda_12_remedy(flavor: Flavor) -> str:
    package = flavor.module.replace("_", "-")
    return f"replace {package} and its {package}-cu13 packages with {package}-cu12"


def _least_capability(flavor: Flavor) -> tuple[int, int]:
    if flavor is Flavor.RTX:
        return 7, 5
    try:
        version = installed_version(flavor)
    except UnavailableError:  # Loading it will tell why.
        return 0, 0
    return (7, 5) if major_and_minor(version) > _LAST_FOR_VOLTA else (7, 0)


def major_and_minor(version: str) -> tuple[int, ...]:
    """Returns a version's major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def installed_version(flavor: Flavor) -> str:
    """Returns the version from the package's metadata where there is some, since loading the libraries is slow."""
    # The name without a suffix is a wrapper, which those who chose their CUDA do not have.
    found = installed_versions([flavor.module, *(f"{flavor.module}_cu{cuda}" for cuda in devices.LEAST_DRIVERS)])
    return next(iter(found.values()), None) or str(import_extra(flavor.module, flavor).__version__)


def missing_cudart() -> str | None:
    """Returns what is wrong if the CUDA runtime is missing.

    Polygraphy copies to and from the GPU through it, and TensorRT's wheels lack it.
    """
    from polygraphy import cuda
    from polygraphy.exception import PolygraphyException

    try:
        with _quiet_polygraphy():
            cuda.wrapper()
    except (OSError, PolygraphyException):
        return "Polygraphy finds no CUDA runtime library. Install nvidia-cuda-runtime-cu12"
    return None


def release_of(flavor: Flavor) -> Release:
    """Describes the installed release. This loads the library, so it is for the builder's process to call."""
    library = bind(flavor)
    return Release(flavor, library.version, library.rtx_targets)


def bound_flavor() -> Flavor | None:
    """Returns the flavour that this process runs engines with, once it has loaded one."""
    if "polygraphy.backend.trt" not in sys.modules:
        return None
    return Flavor.RTX if sys.modules["polygraphy.config"].USE_TENSORRT_RTX else Flavor.TENSORRT


@cache
def bind(flavor: Flavor) -> Library:
    """Loads TensorRT into this process for good.

    Polygraphy reads the flavour once, when its backend is first imported.
    """
    from polygraphy import config

    if bound_flavor() not in (None, flavor):
        raise UnavailableError(
            f"This process already runs engines with the other flavour. Use {flavor.product} from a new one."
        )
    trt = import_extra(flavor.module, flavor)
    if flavor is Flavor.TENSORRT and int(trt.__version__.partition(".")[0]) < _OLDEST_TENSORRT:
        raise UnavailableError(
            f"TensorRT {trt.__version__} is installed, and onnx_amp needs {_OLDEST_TENSORRT} or later."
        )
    config.USE_TENSORRT_RTX = flavor is Flavor.RTX
    loaders = importlib.import_module("polygraphy.backend.trt")
    targets = _rtx_targets(trt) if flavor is Flavor.RTX else []
    return Library(flavor, str(trt.__version__), targets, trt, loaders, _make_logger(trt))


def _rtx_targets(trt: Any) -> list[str]:
    numbers = sorted(int(name[2:]) for name in trt.ComputeCapability.__members__ if name[:2] == "SM")
    return [f"{number // 10}.{number % 10}" for number in numbers]


@contextmanager
def _quiet_polygraphy() -> Iterator[None]:
    """Silences Polygraphy, which prints on standard output, where results go. Its errors are raised as well."""
    from polygraphy.logger import G_LOGGER

    with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="polygraphy|tensorrt")
        yield


def _make_logger(trt: Any) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.heard = Log()

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.heard.errors.append(message)
                if self.heard.aloud:
                    print(message, file=sys.stderr, flush=True)
            elif severity == trt.ILogger.WARNING:
                self.heard.warnings.append(message)
            elif message.startswith(("Layers:", "Total ")):
                self.heard.summary.append(message)

    return Logger()
