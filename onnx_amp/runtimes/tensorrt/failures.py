"""Turns what TensorRT logs about a failure into the node at fault and the cause."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from onnx_amp.errors import InputError, OnnxAmpError, UnavailableError
from onnx_amp.options.choices import Flavor
from onnx_amp.runtimes import devices
from onnx_amp.runtimes.child import CrashError
from onnx_amp.runtimes.results import Port
from onnx_amp.runtimes.tensorrt.library import Release, cuda_12_remedy, major_and_minor

if TYPE_CHECKING:  # It takes longer to import than a small model takes to build.
    import onnx_ir as ir

_OLD_DRIVER = re.compile(r"(?:cudaError|CUDA Error:) 35\b|failure with error: 35\b|CUDA driver version is insufficient")
_OLD_GPU = re.compile(r"Target GPU SM \d+ is not supported|Unsupported SM|no kernel image is available", re.IGNORECASE)
_NO_MEMORY = re.compile(r"out of memory|OutOfMemory|bad_alloc|MemoryError|Cannot allocate memory")
# RTX builds with no driver, and its failures then also log that, which is never the cause. Every int64
# input and output brings a reminder to bind it as one, and every name that two branches share brings a line.
# An initializer of no elements, such as a Resize's unused region, is said to lose data that it does not have.
_NOISE = re.compile(
    rf"{_OLD_DRIVER.pattern}|^Invalid Node - |has Int64 binding|will not be queryable|Empty initializer "
)
_LOCATION = re.compile(r"^\w+\.cpp:\d+: |\[\w+\.(?:cpp|h):\d+: \w+\] ")
_WRAPPING = re.compile(r"^(?:\[[^\]]*\]|\S+:) ?Error Code \d+: [\w ]+ \((?P<cause>.*?)(?: In \w+ at \S+:\d+)?\s*\)?$")
_NO_IMPLEMENTATION = re.compile(
    r"plugin.*not (?:found|registered)|no runners that implement|No importer registered|^false$",
    re.IGNORECASE,
)
_LONGEST_CAUSE = 400
_FIRST_WITH_UNEQUAL_BRANCHES = 10, 11
_KILLED = -9
_STOPPED = (-1, -2, -15)  # These are SIGHUP, SIGINT and SIGTERM.


class UnbuildableError(InputError):
    """TensorRT cannot read or build this model, which another runtime may well run."""


def causes(messages: Iterable[str]) -> list[str]:
    """Returns the first line of each message that says something, without TensorRT's source locations."""
    found = []
    for message in messages:
        line = next((line for line in message.splitlines() if line.strip() and not _NOISE.search(line)), None)
        if line:
            wrapped = _WRAPPING.match(line)
            cause = _LOCATION.sub("", wrapped["cause"] if wrapped else line)
            found.append(" ".join(cause.split())[:_LONGEST_CAUSE])
    return list(dict.fromkeys(found))


def summarise_causes(messages: Iterable[str]) -> str:
    """Returns the first three causes as one phrase."""
    return "; ".join(cause.rstrip(".") for cause in causes(messages)[:3]) or "it logged no cause"


def parse_failure(release: Release, parser: Any, inputs: Iterable[Port]) -> OnnxAmpError:
    """Returns an error with a line for each kind of failure, so that one run shows all that stands in the way."""
    # The parser's own words for this are those of an assertion that names no input.
    lines = {
        (port.name, ""): f"The input {port.name!r} is {port.dtype} and sets a shape, which only an int32 or int64 "
        "input may. Export it as integers, or as a constant."
        for port in inputs
        if port.is_shape_tensor and "float" in port.dtype
    }
    for error in map(parser.get_error, range(parser.num_errors)):
        op, cause = error.node_operator(), summarise_causes([error.desc()])
        if _NO_MEMORY.search(cause):
            return out_of_memory(release, cause)
        label = _node_label(error.node_name(), op, error.node()) if op else "The model"
        lines.setdefault((op, cause), f"{label}: {_with_advice(release, op, cause)}.")
    details = "\n".join(f"  {line}" for line in list(lines.values())[:10])
    return UnbuildableError(f"{release.name} cannot read the model.\n{details}".strip())


def build_failure(release: Release, messages: Sequence[str], model: "ir.Model") -> OnnxAmpError:
    cause = summarise_causes(messages)
    if release.flavor is Flavor.TENSORRT and (outdated := outdated_machine(release, messages)):
        return outdated
    if _NO_MEMORY.search(cause):
        return out_of_memory(release, cause)
    node = _node_named_in("\n".join(messages), model)
    if node is None:
        return UnbuildableError(f"{release.name} cannot build the model: {_with_advice(release, '', cause)}.")
    return UnbuildableError(
        f"{release.name} cannot build the model.\n"
        f"  {_node_label(node.name, node.op_type, None)}: {_with_advice(release, node.op_type, cause)}."
    )


def crash_failure(release: Release, doing: str, crash: CrashError, model: "ir.Model") -> OnnxAmpError:
    """Returns the error for a crash. It blames the model, unless memory ran out or someone stopped the builder."""
    said = "; ".join(cause.rstrip(".") for cause in causes(crash.output.splitlines())[-3:])
    if _NO_MEMORY.search(crash.output):
        return out_of_memory(release, said)
    if crash.status == _KILLED:
        return UnavailableError(
            f"{release.name} was killed while {doing} the model, as the system does when memory runs out. "
            "Give it more memory, or try smaller --max-shapes or a lower --optimization-level."
        )
    if crash.status in _STOPPED:
        return UnavailableError(f"{release.name} was stopped by {crash.ending} while {doing} the model.")
    crashed = f"{release.name} crashed with {crash.ending} while {doing} the model."
    lines = [crashed, f"It last said: {said}."] if said else [crashed]
    advice = "The fault is in TensorRT or a plugin. Try another release of it, or another --optimization-level."
    return UnbuildableError("\n  ".join([*lines, _known_crash_advice(release, model) or advice]))


def start_failure(release: Release, messages: Sequence[str]) -> UnavailableError:
    return outdated_machine(release, messages) or UnavailableError(
        f"{release.name} does not start: {summarise_causes(messages)}. "
        "Check the GPU and its driver with `onnx_amp doctor`."
    )


def outdated_machine(release: Release, messages: Iterable[str]) -> UnavailableError | None:
    """Returns an error for work that needs the GPU, if the log blames the age of the GPU or of its driver."""
    text = "\n".join(messages)
    if _OLD_DRIVER.search(text):
        driver = f"NVIDIA driver {version}" if (version := devices.driver_version()) else "The NVIDIA driver"
        return UnavailableError(
            f"{driver} is too old for {release.name} (CUDA error 35). Update it: CUDA 13 needs "
            f"{devices.LEAST_DRIVERS[13]} or later. Or {cuda_12_remedy(release.flavor)}."
        )
    if found := _OLD_GPU.search(text):
        return UnavailableError(
            f"{release.name} has no code for this GPU ({found[0]}). Choose another with CUDA_VISIBLE_DEVICES, or "
            "install a release that supports it."
        )
    return None


def out_of_memory(release: Release, cause: str) -> UnavailableError:
    return UnavailableError(f"{release.name} ran out of memory: {cause}. Free some, or try smaller --max-shapes.")


def _known_crash_advice(release: Release, model: "ir.Model") -> str | None:
    for index, node in enumerate(model.graph.all_nodes()):
        if release.flavor is Flavor.RTX and node.op_type == "Attention" and len(set(node.inputs[:3])) == 1:
            return (
                f"{_node_label(node.name, node.op_type, index)} has one tensor as query, key and value, which "
                "TensorRT-RTX 1.7 crashes on. Export at opset 22 or lower, where attention is MatMul and Softmax."
            )
    return None


def _node_label(name: str | None, op: str, index: int | None) -> str:
    return f"Node {name!r} ({op})" if name else f"Node number {index} ({op})"


def _with_advice(release: Release, op: str, cause: str) -> str:
    """Returns the cause, with a remedy where one is known."""
    if (
        "IIfConditional" in cause
        and release.flavor is Flavor.TENSORRT
        and major_and_minor(release.version) < _FIRST_WITH_UNEQUAL_BRANCHES
    ):
        return (
            f"{cause}. An If's branches may differ in size, as a merged decoder's do, only from TensorRT 10.11. "
            "Use a later release, or a graph without the If, such as the separate decoders"
        )
    if op and _NO_IMPLEMENTATION.search(cause):
        other = "ordinary TensorRT (--flavor tensorrt) may, or " if release.flavor is Flavor.RTX else ""
        return f"{release.flavor.product} does not implement {op}; {other}give a library with --plugin"
    found = cause.partition("but must have type")[0].casefold()  # The rest lists the types that would do.
    if op and "uint8" in found:
        return f"{cause}. TensorRT computes nothing in uint8, so the Cast to another type must come before this node"
    if op and re.search("bf16|bfloat16", found):
        return f"{cause}. If it has no BF16 form, convert with --keep-ops {op}"
    return cause


def _node_named_in(text: str, model: "ir.Model") -> "ir.Node | None":
    """Returns the node with the longest name that stands alone in `text`. TensorRT may add _1 to a name."""
    if "ForeignNode" in text:  # That is a whole fused region, whose name holds its first and last nodes.
        return None
    nodes = [node for node in model.graph.all_nodes() if node.name and node.name in text]
    for node in sorted(nodes, key=lambda node: -len(node.name or "")):
        name = re.escape(node.name or "")
        # A plain word or number may be there by chance, so it counts only where TensorRT puts names.
        places = rf"// {name}$|{name}(?:_\d+)? has no runners|\({name}:"
        if not name.isalnum():
            places += rf"|(?<![\w/]){name}(?:_\d+)?(?![\w/])"
        if re.search(places, text, re.MULTILINE):
            return node
    return None
