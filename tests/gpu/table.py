"""The one table that `make test-gpu` ends with, in Markdown."""

from onnx_amp.text import number

_COLUMNS = "Model", "Precision", "Emulated drift", "Engine drift", "CUDA drift", "Engine, ms", "Against, ms", "Tests"
_PACKAGES = "onnx_amp", "onnxruntime", "polygraphy", "tensorrt"


def table(environment, rows):
    """`rows` has each case's figures, and the outcomes of its tests by name. A missing figure is "not run"."""
    gpu = environment.gpus[0]
    versions = [f"{name} {version}" for name, version in environment.versions.items() if name.startswith(_PACKAGES)]
    runtimes = sorted({row["runtime"] for row in rows.values() if "runtime" in row})
    lines = [_COLUMNS, ["---"] * len(_COLUMNS), *(_cells(case, row) for case, row in rows.items())]
    return "\n".join(
        [
            f"{gpu.name}, compute capability {gpu.capability}, driver {environment.driver}, {environment.platform}.",
            f"Engines: {'; '.join(runtimes) or 'none ran'}. Packages: {', '.join(versions)}.",
            "",
            *(f"| {' | '.join(cells)} |" for cells in lines),
        ]
    )


def _cells(case, row):
    drifts = [number(row[name]) if name in row else "not run" for name in ("emulated", "engine", "cuda")]
    own, rivals = (row.get("timings", [])[start::2] for start in (1, 0))
    times = [" + ".join(f"{timing['median_ms']:.3g}" for timing in each) or "not run" for each in (own, rivals)]
    against = f"{times[1]} in {rivals[0]['precision'].upper()}" if rivals else times[1]
    precision = case.precision.upper() + (", repaired on the engine" if row.get("is_repaired") else "")
    return [case.model, precision, *drifts, times[0], against, _outcome(row["outcomes"])]


def _outcome(outcomes):
    if failed := [name for name, outcome in outcomes.items() if outcome == "failed"]:
        return f"FAILED: {', '.join(failed)}"
    passed = list(outcomes.values()).count("passed")
    return f"{passed} passed" if passed else "not run"
