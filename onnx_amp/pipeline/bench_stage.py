"""Times each engine of a run against the engine that it has to beat."""

from pathlib import Path

from onnx_amp.checks import Check
from onnx_amp.operations.bench import bench, tuned_shapes
from onnx_amp.operations.beside_fp16 import competes_with_fp16
from onnx_amp.reports.engines import engines_of
from onnx_amp.reports.report import Report
from onnx_amp.rewrite.dequantise import dequantised
from onnx_amp.runtimes.tensorrt.manifest import engine_for


def time_engines(report: Report, source: Path, model: Path, min_speedup: float) -> Report:
    """Returns a new report with two timings and a check for each graph and profile of the run's engines."""
    timed = Report(command="bench", model=report.model)
    for graph, engine in engines_of(report).items():
        # An 8-bit engine is worth its error only if it beats the FP16 one.
        is_quantised = competes_with_fp16(engine.manifest)
        rival, kind = (dequantised(model / graph), "FP16") if is_quantised else (source / graph, "FP32")
        models = rival, engine_for(graph, report.files["engine"].path)
        for case, shapes in tuned_shapes(engine.manifest, graph).items():
            wide, mixed = bench(models, shapes=shapes or None).timings
            for timing in wide, mixed:
                timing.model, timing.case = Path(timing.model).name, case
            if is_quantised:
                wide.model = "the same model in FP16"
            name = f"speed-up of {case}" if case else "speed-up"
            detail = f"{mixed.speedup:.2f}x the {kind} engine, at least {min_speedup:g}x needed ({mixed.runtime})"
            timed.timings += [wide, mixed]
            timed.checks.append(Check.judged(name, mixed.speedup >= min_speedup, detail, mixed.speedup, min_speedup))
    return timed
