"""Shows what TensorRT and the machine said: the engine and its audit, timings, and the environment."""

from collections import Counter
from collections.abc import Iterator, Mapping

from onnx_amp.options.shapes import spell_profile, spell_shape
from onnx_amp.reports.engines import engines_of, first_manifest
from onnx_amp.reports.report import Report
from onnx_amp.reports.section import Block, ShellLine, Table, abridged
from onnx_amp.runtimes.results import Audit, Engine, Manifest, Profile
from onnx_amp.runtimes.tensorrt.axes import axis_ranges
from onnx_amp.text import commonest, counted, qualified, size, some

_NARROWED_SHOWN = 8
_KERNELS_SHOWN = 500
_ALIKE_SHOWN = 3
_KERNEL_KINDS = {"none": "on integers or shapes only", "mixed": "in more than one type"}


def engine(report: Report) -> Iterator[Block]:
    """Yields what was built and what the audit found. After `build`, it also yields the shapes that were built for."""
    if not (engines := engines_of(report)):
        return
    manifest = first_manifest(report)
    yield f"{manifest.runtime}, for {manifest.target}{'; TF32 on' if manifest.settings.tf32 else ''}"
    if report.engines:
        rows = [(graph, size(built.size), *_audit_cells(built.audit)) for graph, built in engines.items()]
        yield Table(("Graph", "Engine", "Kernels", "Fused attention", "Working memory"), rows, figures=range(1, 5))
    elif report.engine and report.engine.audit:
        yield _audit_summary(report.engine.audit)
    if any(built.audit and built.audit.other_profiles for built in report.engines.values()):
        yield "Each profile has its own kernels, and they are counted apart."
    yield from _beside_fp16(engines)
    yield from _narrowed_nodes(engines)
    if report.command != "build":
        return
    if report.engine:
        yield from engine_settings(report.engine)
    elif ranges := [(graph, *row) for graph, built in engines.items() for row in _axis_rows(built.manifest)]:
        yield Table(("Graph", "Profile", "Axes"), ranges)  # A folder's trtexec lines would fill screens.


def engine_settings(built: Engine) -> Iterator[Block]:
    """Yields each profile's range of shapes, and the trtexec line that builds the same engine."""
    manifest = built.manifest
    for index, profile in enumerate(filter(None, manifest.profiles)):
        title = f"Input, profile {index}" if manifest.other_profiles else "Input"
        yield Table((title, "Smallest", "Tuned for", "Largest"), input_rows(profile))
    yield ShellLine(built.trtexec)


def input_rows(profile: Profile) -> list[tuple[str, ...]]:
    """Returns a row for each input. A cache is dozens of inputs with one range, and gets one row."""
    spelt = {name: tuple(map(spell_shape, shapes.bounds)) for name, shapes in profile.items()}
    rows = []
    for name, shapes in spelt.items():
        alike = [other for other in spelt if spelt[other] == shapes]
        if len(alike) <= _ALIKE_SHOWN:
            rows.append((name, *shapes))
        elif name == alike[0]:
            rows.append((some(alike, 1), *shapes))
    return rows


def _axis_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    for index, profile in enumerate(filter(None, manifest.profiles)):
        yield str(index), spell_profile(axis_ranges(manifest.inputs, profile)).replace(",", ", ")


def _audit_cells(audit: Audit | None) -> tuple[str, str, str]:
    """Returns the cells for an engine's kernels, fused attention blocks and working memory."""
    if audit is None:
        return "not listed", "", ""
    activations = "" if audit.activation_bytes is None else size(audit.activation_bytes)
    kernel_counts = " / ".join(f"{count:,}" for count in audit.kernel_counts)
    return kernel_counts, f"{audit.fused_attention}{_of_all_attention(audit)}", activations


def _of_all_attention(audit: Audit) -> str:
    """Returns a suffix such as " of 12" if some attention blocks were not fused."""
    return f" of {audit.attention_blocks}" if audit.fused_attention < audit.attention_blocks else ""


def _audit_summary(audit: Audit) -> str:
    kinds = {_KERNEL_KINDS.get(kind, f"in {kind.upper()}"): n for kind, n in audit.kernels_by_precision.items()}
    parts = [f"{counted(len(audit.kernels), 'kernel')} ({commonest(kinds)})"]
    if audit.fused_attention or audit.attention_blocks:
        parts.append(counted(audit.fused_attention, "fused attention block") + _of_all_attention(audit))
    if audit.other_profiles:
        parts[-1] += " in profile 0"
        parts += [f"{counted(n, 'kernel')} in profile {at}" for at, n in enumerate(audit.other_profiles, start=1)]
    if sums := Counter(str(kernel.accumulator) for kernel in audit.kernels if kernel.accumulator):
        parts.append(f"accumulators shown: {commonest(sums)}")
    if audit.weight_bytes is not None:
        parts.append(f"{size(audit.weight_bytes)} of weights")
    if audit.activation_bytes is not None:
        parts.append(f"{size(audit.activation_bytes)} of working memory")
    return ", ".join(parts)


def _beside_fp16(engines: Mapping[str, Engine]) -> Iterator[Block]:
    """Yields a table that sets each 8-bit engine beside the same model's FP16 engine."""
    rows = []
    for graph, built in engines.items():
        if both := built.beside_fp16:
            for kind, each in (str(built.manifest.eight_bit).upper(), both.own), ("FP16", both.fp16):
                name = f"{graph} {kind}".strip()
                rows.append((name, f"{each.kernels:,}", size(each.weight_bytes or 0), size(each.moved_bytes)))
    if rows:
        yield Table(("At the tuned shapes", "Kernels", "Weights", "Moved in a run"), rows, figures=range(1, 4))


def _narrowed_nodes(engines: Mapping[str, Engine]) -> Iterator[Block]:
    """Yields the nodes that the plan keeps in FP32 but that TensorRT put in 16 bits."""
    rows = [
        (qualified(graph, item.node), item.kernel, item.evidence)
        for graph, built in engines.items()
        for item in (built.audit.narrowed if built.audit else [])
    ]
    if rows:
        yield from abridged(
            Table(("Planned as FP32, yet 16-bit", "Kernel", "Evidence"), rows), _NARROWED_SHOWN, _rest_is_in_json
        )


def _rest_is_in_json(hidden: int) -> str:
    return f"And {hidden:,} more, which the JSON report lists."


def protection_table(audit: Audit) -> Table:
    """Shows what became of the nodes that the plan keeps in FP32 for accuracy."""
    counts = {
        "are in a kernel that shows FP32": audit.confirmed,
        "are inside a fused kernel with 16-bit edges, whose inner types TensorRT does not list": len(audit.opaque),
        "are named by no kernel, as when folded into constants": len(audit.untraced),
        "are computed or stored in 16 bits": len(audit.narrowed),
    }
    rows = [(f"{count:,}", fate) for fate, count in counts.items() if count]
    return Table(("Nodes kept in FP32", ""), rows, figures=(0,), self_evident=not rows)


def kernels(audit: Audit) -> Iterator[Block]:
    rows = [(kernel.name, kernel.kind, kernel.precision, f"{len(kernel.nodes):,}") for kernel in audit.kernels]
    return abridged(
        Table(("Kernel", "Kind", "Precision", "ONNX nodes"), rows, figures=(3,)), _KERNELS_SHOWN, _rest_is_in_json
    )


def speed(report: Report) -> Iterator[Block]:
    if not report.timings:
        return
    rows = [
        (
            f"{timing.model} ({timing.case})" if timing.case else timing.model,
            (timing.precision or "").upper(),
            f"{timing.median_ms:.3f}",
            f"{timing.p95_ms:.3f}",
            f"{timing.throughput:,.1f}",
            f"{timing.upload_ms + timing.download_ms:.3f}",
            f"{timing.speedup:.2f}x",
        )
        for timing in report.timings
    ]
    columns = "Model", "Type", "Median ms", "p95 ms", "Runs/s", "Copies ms", "Speed-up"
    yield Table(columns, rows, figures=range(2, len(columns)))
    runtimes = "; ".join(dict.fromkeys(timing.runtime for timing in report.timings))
    shapes = (f"{name} {spell_shape(shape)}" for name, shape in report.timings[0].shapes.items())
    inputs = "the shapes that each profile is tuned for" if report.timings[0].case else ", ".join(shapes)
    yield f"Runtime: {runtimes}. Inputs: {inputs}. Latency leaves out the copies."


def versions(report: Report) -> Iterator[Block]:
    if machine := report.environment:
        rows = [("platform", machine.platform), *machine.versions.items()]
        rows += [("driver", machine.driver)] if machine.driver else []
        yield Table(("Package", "Version"), rows, self_evident=True)


def devices(report: Report) -> Iterator[Block]:
    if report.environment and report.environment.gpus:
        rows = [
            (str(gpu.index), gpu.name, gpu.capability, size(gpu.memory_bytes) if gpu.memory_bytes else "")
            for gpu in report.environment.gpus
        ]
        yield Table(("GPU", "Name", "Capability", "Memory"), rows, figures=(3,))


def findings(report: Report) -> Iterator[Block]:
    if report.environment:
        rows = []
        for finding in report.environment.findings:
            rows.append(("ok" if finding.ok else "problem", finding.topic, finding.detail))
            if finding.remedy:
                rows.append(("", "", f"Remedy: {finding.remedy}"))
        yield Table(("State", "Topic", "Detail"), rows, self_evident=True)
