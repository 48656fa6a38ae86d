"""Puts a serialized engine on the GPU, or explains why it does not go there."""

from typing import Any

from onnx_amp.errors import InputError, UnavailableError
from onnx_amp.runtimes import devices
from onnx_amp.runtimes.results import Manifest
from onnx_amp.runtimes.tensorrt import failures
from onnx_amp.runtimes.tensorrt.library import Library, bind
from onnx_amp.runtimes.tensorrt.manifest import incompatibilities
from onnx_amp.runtimes.tensorrt.network import instantiate, load_plugins


def load_engine(library: Library, serialized: bytes, manifest: Manifest | None, label: str) -> Any:
    """Returns the loaded engine. TensorRT has the last word on what loads, and the manifest only explains a refusal."""
    from polygraphy.exception import PolygraphyException

    with library.listening() as log:
        load_plugins(library, manifest.settings.plugins if manifest else [])
        try:
            return library.loaders.engine_from_bytes(serialized, instantiate(library, library.trt.Runtime))
        except PolygraphyException as error:
            if outdated := failures.outdated_machine(library, log.errors):
                raise outdated from error
            gpus = devices.gpus()
            reasons = incompatibilities(manifest, library.flavor, library.version, gpus[0]) if manifest and gpus else []
            if reasons:
                raise UnavailableError(
                    f"{label} does not fit this machine: {'; '.join(reasons)}. Build it again here."
                ) from error
            raise InputError(
                f"{library.name} cannot load {label}: {failures.summarise_causes(log.errors)}. "
                "An engine loads only in the release of TensorRT that built it, on the GPUs that it was built for."
            ) from error


def inspect_engine(serialized: bytes, manifest: Manifest) -> str:
    """Returns the inspector's JSON. It is empty when the engine does not load, which need not spoil a good build."""
    library = bind(manifest.flavor)
    try:
        engine = load_engine(library, serialized, manifest, "the engine")
    except (InputError, UnavailableError):
        return ""
    with library.listening():
        inspector = engine.create_engine_inspector()
        # Until shapes are set, TensorRT 10 gives "N/A due to dynamic shapes" in place of a tensor's type.
        dynamic = [port.name for port in manifest.inputs if -1 in port.shape]
        if dynamic and (context := engine.create_execution_context()):
            for name in dynamic:
                context.set_input_shape(name, manifest.profile[name].opt)
            inspector.execution_context = context
        return str(inspector.get_engine_information(library.trt.LayerInformationFormat.JSON))
