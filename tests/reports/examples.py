"""Made-up reports for testing what is done with one. No figure here is a measurement."""

import io

from rich.console import Console

from onnx_amp.checks import Check, Status
from onnx_amp.exporters.result import Export
from onnx_amp.formats.plan import Decision, Plan, Rule
from onnx_amp.graph.summary import OpCounts, Summary
from onnx_amp.metrics.result import Figure, Kind, OutputResult, SampleFigure, Validation
from onnx_amp.options.choices import Precision
from onnx_amp.reports.report import FileEntry, Report, StageRun
from onnx_amp.reports.terminal import show
from onnx_amp.runtimes.results import Audit, Engine, Kernel, Manifest, Port, Settings, ShapeRange, Timing
from onnx_amp.tuning.findings import Diagnosis, Finding, NodeDrift, SearchSummary, TensorPeak

HOSTILE = (
    "</script><script>window.hacked=1</script><img src=x onerror='window.hacked=1'>"
    '[bold red]x[/] | `a` **b** [link](page) :smile: {{ 7*7 }} " \\ ]]> &amp; é\x1b[2J\x00\n# heading'
)
GPU = "TensorRT 11.4 on Test GPU"


def shown(report, verbose=False, **console):
    show(report, Console(file=(file := io.StringIO()), color_system=None, **console), verbose=verbose)
    return file.getvalue()


def validation(drift=1e-3, runtime="emulated FP16", name="logits"):
    status = Status.PASSED if drift <= 1e-2 else Status.FAILED
    check = Check(name=f"drift of {name}", status=status, detail=f"{drift:.2e} ({runtime})", value=drift, limit=1e-2)
    output = OutputResult(
        name=name,
        kind=Kind.CLASSES,
        drift=drift,
        drift_limit=1e-2,
        worst_samples=[SampleFigure(sample=f"photo of {name}", value=2 * drift)],
        metrics={"drift": Figure(value=drift, text=f"{drift:.2e}"), "top1": Figure(value=1, text="100%")},
    )
    return Validation(runtime=runtime, data="photos", samples=4, outputs=[output], checks=[check])


def summary(low_macs=990, op="Conv"):
    return Summary(
        precision=Precision.FP16,
        ops={op: OpCounts(fp16=3), "Softmax": OpCounts(fp32=1), "Shape": OpCounts(other=2)},
        casts=2,
        macs=1000,
        low_macs=low_macs,
        weight_bytes=2000,
        low_weight_bytes=1000,
    )


def engine(kernels=20, flavor="rtx", name="x"):
    manifest = Manifest(
        flavor=flavor,
        tensorrt_version="1.7",
        platform="Linux x86_64",
        target="compute capability 8.9",
        compute_capabilities=["8.9"],
        precision=Precision.FP16,
        source_sha256="0" * 64,
        engine_sha256="1" * 64,
        settings=Settings(),
        profile={name: ShapeRange(min=[1, 8], opt=[4, 8], max=[16, 8])},
        inputs=[Port(name=name, dtype="float32", shape=[-1, 8])],
        outputs=[Port(name="y", dtype="float32", shape=[-1, 4])],
    )
    audit = Audit(
        origin="build log",
        kernels=[Kernel(name=f"{name}{n}", kind="gemm", precision="fp16", nodes=[name]) for n in range(kernels)],
        fused_attention=2,
        weight_bytes=54_000_000,
        activation_bytes=None,
        confirmed=1,
    )
    return Engine(manifest=manifest, audit=audit, size=54_000_000, seconds=1, trtexec=f"trtexec --shapes={name}")


def timings(median_ms=1.0, runtime=GPU, batch=4):
    return [
        Timing(
            model=model,
            runtime=runtime,
            gpu=runtime.partition(" on ")[2],
            precision=precision,
            shapes={"x": [batch, 8]},
            iterations=100,
            median_ms=median,
            p95_ms=median * 1.1,
            throughput=1000 / median,
            upload_ms=0.1,
            download_ms=0.1,
            speedup=2 / median,
        )
        for model, precision, median in (
            ("model.onnx", "fp32", 2.0),
            ("model.fp16.engine", "fp16", median_ms),
        )
    ]


def full_report(name="net", nodes=12, drift=1e-3):
    """`name` goes wherever a model's own text could."""
    names = [f"{name}/block{index}" for index in range(nodes)]
    decisions = {
        node: Decision("Conv", Precision.FP16, Rule.LIST, "on the allow list")
        if index % 3
        else Decision("Softmax", Precision.FP32, Rule.RANGE, f"'{name}' reaches {70_000 + index % 50:,}")
        for index, node in enumerate(names)
    }
    depth = [
        NodeDrift(node=node, op="Conv", tensor=node, drift=drift * (index + 1) / nodes, added=1e-5)
        for index, node in enumerate(names)
    ]
    measured = validation(drift, name=name)
    finding = Finding(node=name, op=name, tensor=name, kind="overflow", cause=name, remedy=f"--keep-nodes {name}")
    return Report(
        command="run",
        model=name,
        pipeline="deploy",
        checks=[*measured.checks, Check(name="bench", status=Status.NOT_RUN, detail="it needs a GPU")],
        warnings=[f"{name} has a stale shape."],
        files={
            "source": FileEntry(path=name, size=102_000_000),
            "model": FileEntry(path="m.onnx", size=51_000_000),
        },
        stages=[
            StageRun(name="export", outcome="cached"),
            StageRun(name="convert", outcome="done", seconds=2),
        ],
        versions={"onnx_amp": "0.1.0"},
        export=Export(source=name, exporter="PyTorch", path=name, size=1, opset=18, inputs=[name], outputs=[name]),
        summary=summary(op=name),
        search=SearchSummary(
            trials=3, seconds=2, timed_out=False, kept=names[:1], search_samples=4, held_out_samples=4
        ),
        validation=measured,
        engine=engine(name=name),
        diagnosis=Diagnosis(runtime="emulated FP16", sample=name, first=finding, worst=depth[:3], depth=depth),
        plan=Plan(graph="0", precision=Precision.FP16, nodes=decisions),
        peaks=[
            TensorPeak(tensor=node, peak=2.0 ** (index % 18), low=index % 18 < 16) for index, node in enumerate(names)
        ],
    )
