"""What this machine can do, and how to mend what it cannot."""

import platform
from collections.abc import Iterator, Mapping

from onnx_amp.errors import InputError, UnavailableError, installed_versions
from onnx_amp.options.choices import Flavor
from onnx_amp.reports.report import Report
from onnx_amp.runtimes import devices
from onnx_amp.runtimes.results import LEAST_CAPABILITY, Environment, Gpu, Observation
from onnx_amp.runtimes.tensorrt import library
from onnx_amp.runtimes.tensorrt.manifest import this_platform
from onnx_amp.runtimes.tensorrt.process import process_for

_CORE = ("onnx_amp", "onnx", "onnx-ir", "onnxconverter-common", "numpy")
_ONNXRUNTIME = ("onnxruntime", "onnxruntime-gpu")
_TENSORRT = ("polygraphy", "tensorrt", "tensorrt-cu12", "tensorrt-rtx", "tensorrt-rtx-cu12")
_EXPORT = ("torch", "transformers", "onnxscript")


def doctor() -> Report:
    """Looks and changes nothing. A missing part is a finding with a remedy, never an error."""
    packages = installed_versions([*_CORE, *_ONNXRUNTIME, *_TENSORRT, *_EXPORT])
    versions, gpus = {"python": platform.python_version(), **packages}, devices.gpus()
    flavor, building = _builder()
    onnxruntime = _onnxruntime(versions)
    findings = [*_gpu(gpus), onnxruntime, building, _cudart(flavor), _export(versions)]
    if gpus and flavor:
        findings.append(_running_engines())
    if gpus and flavor is Flavor.RTX and library.installed(Flavor.TENSORRT):  # why it was passed over
        findings.append(_from_reason("--flavor tensorrt", library.gpu_obstacle(Flavor.TENSORRT), "available"))
    if gpus and onnxruntime.ok:
        findings += _running_on_cuda()
    environment = Environment(
        platform=this_platform(),
        versions=versions,
        driver=devices.driver_version(),
        gpus=gpus,
        flavor=flavor,
        findings=findings,
    )
    return Report(command="doctor", model="", environment=environment)


def _gpu(gpus: list[Gpu]) -> Iterator[Observation]:
    if not gpus:
        yield Observation(
            topic="GPU",
            ok=False,
            detail=f"{devices.why_no_gpu()}, so drift is emulated and engines cannot run",
            remedy="Check that nvidia-smi lists a GPU. A container needs --gpus all.",
        )
        return
    for precision, (major, minor) in LEAST_CAPABILITY.items():
        supported = gpus[0].supports(precision)
        yield Observation(
            topic=precision.upper(),
            ok=supported,
            detail=f"{gpus[0].name} has compute capability {gpus[0].capability}; {major}.{minor} is needed",
            remedy=None if supported else "Choose another --precision, or another GPU with CUDA_VISIBLE_DEVICES.",
        )


def _onnxruntime(versions: Mapping[str, str]) -> Observation:
    present = [f"{package} {versions[package]}" for package in _ONNXRUNTIME if package in versions]
    problem = f"{' and '.join(present)} are both installed, and overwrite each other" if present[1:] else None
    try:
        # Uninstalling either package leaves the other's folder without its contents.
        from onnxruntime import InferenceSession  # noqa: F401
    except ImportError as error:
        problem = f"cannot be imported ({error})"
    remedy = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
    return Observation(
        topic="ONNX Runtime",
        ok=problem is None,
        detail=problem or "".join(present) or "installed",
        remedy=remedy if problem else None,
    )


def _builder() -> tuple[Flavor | None, Observation]:
    try:
        with process_for(flavor := library.choose()) as child:
            release = child.call(library.release_of, flavor)
    except (InputError, UnavailableError) as error:
        return None, Observation(topic="Building engines", ok=False, detail="not available", remedy=str(error))
    return flavor, Observation(topic="Building engines", ok=True, detail=f"with {release.name}")


def _cudart(flavor: Flavor | None) -> Observation:
    try:
        with process_for(flavor or Flavor.AUTO) as child:
            reason = child.call(library.missing_cudart)
    except (InputError, UnavailableError) as error:
        reason = str(error).removesuffix(".")
    return _from_reason("CUDA runtime", reason, "found by Polygraphy")


def _export(versions: Mapping[str, str]) -> Observation:
    missing = ", ".join(package for package in _EXPORT if package not in versions)
    reason = f"needs {missing}. Install onnx_amp[export]" if missing else None
    return _from_reason("Exporting", reason, "from PyTorch and model hubs")


def _running_engines() -> Observation:
    from onnx_amp.runtimes.tensorrt import runner

    return _from_reason("--runtime tensorrt", runner.unavailable(), "available")


def _running_on_cuda() -> Iterator[Observation]:
    from onnx_amp.runtimes import cuda

    yield _from_reason("--runtime cuda", reason := cuda.unavailable(), "available")
    if reason is None:
        yield _from_reason("cuDNN", cuda.missing_cudnn(), "runs a Conv")


def _from_reason(topic: str, reason: str | None, otherwise: str) -> Observation:
    """Makes a finding of `reason`, which gives the cause and then a sentence with the remedy."""
    cause, _, remedy = (reason or otherwise).partition(". ")
    return Observation(topic=topic, ok=reason is None, detail=cause, remedy=f"{remedy}." if remedy else None)
