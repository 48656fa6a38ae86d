"""Sets an 8-bit engine beside the FP16 engine of the same model, by what the builder lists. That needs no GPU."""

from collections.abc import Iterator

from onnx_amp import progress
from onnx_amp.errors import InputError
from onnx_amp.formats.scheme import SCHEMES
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.save import on_disk
from onnx_amp.options.choices import Precision
from onnx_amp.rewrite.dequantise import dequantised
from onnx_amp.runtimes.results import Audit, BesideFp16, Footprint, Manifest
from onnx_amp.runtimes.tensorrt.builder import BuiltEngine, build_engine
from onnx_amp.runtimes.tensorrt.profile import ShapeRequest
from onnx_amp.text import counted, size


def competes_with_fp16(manifest: Manifest) -> bool:
    return manifest.eight_bit is not None and manifest.precision is Precision.FP16


def beside_fp16(source: ModelSource, built: BuiltEngine) -> BesideFp16 | None:
    """Compares them at the shapes that the first profile is tuned for, since a listing gives no dynamic size.

    It returns None for any other engine, and if TensorRT cannot build or list one of the two.
    """
    manifest = built.manifest
    if not (built.audit and _may_be_slower(built)):
        return None
    shapes = {name: limits.opt for name, limits in manifest.profile.items()}

    def audit_of(model: ModelSource) -> Audit | None:
        with on_disk(model) as path:
            return build_engine(
                manifest.flavor, path, shapes=ShapeRequest(opt=shapes), settings=manifest.settings
            ).audit

    try:
        with progress.task("Setting the engine beside FP16's"):
            is_static = all(limits.min == limits.max for limits in manifest.profile.values())
            own, fp16 = built.audit if is_static else audit_of(source), audit_of(dequantised(source))
    except InputError:
        return None
    return BesideFp16(own=_footprint(own), fp16=_footprint(fp16), shapes=shapes) if own and fp16 else None


def doubts_about(built: BuiltEngine, found: BesideFp16 | None) -> Iterator[str]:
    """Yields a warning if the engine may be slower than FP16's.

    More kernels and bytes can undo what fewer bits gain.
    """
    if not _may_be_slower(built):
        return
    kind, remedy = str(built.manifest.eight_bit).upper(), "Time both on your GPU, as the deploy pipeline does."
    if found is None:
        yield f"The {kind} engine could not be set beside the FP16 one, and may be the slower. {remedy}"
    elif found.own.moved_bytes > found.fp16.moved_bytes:
        own, fp16 = (
            f"{size(each.moved_bytes)} in {counted(each.kernels, 'kernel')}" for each in (found.own, found.fp16)
        )
        yield f"The {kind} engine may be slower than FP16: a run moves {own}, against {fp16}. {remedy}"


def _may_be_slower(built: BuiltEngine) -> bool:
    """Weights that are unpacked inside their products add no kernel and no tensor, and only save bytes."""
    audit = built.audit
    is_only_packed = (
        audit and audit.unpacked_inside and not (audit.unpacked_apart or audit.kernels_by_precision.keys() & SCHEMES)
    )
    return competes_with_fp16(built.manifest) and not is_only_packed


def _footprint(audit: Audit) -> Footprint:
    return Footprint(kernels=len(audit.kernels), weight_bytes=audit.weight_bytes, moved_bytes=audit.moved_bytes)
