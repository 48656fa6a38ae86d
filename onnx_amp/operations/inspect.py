"""`inspect`: how much of a model is 16-bit, whether it can overflow, and given its plan, why."""

from onnx_amp.analysis.assumptions import InputAssumptions, ranges_of_inputs
from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.analysis.proof import Prover
from onnx_amp.errors import InputError
from onnx_amp.files import StrPath
from onnx_amp.formats.plan import Plan, plan_from
from onnx_amp.graph.cost import count_macs
from onnx_amp.graph.load import ModelSource, describe
from onnx_amp.graph.model import LONE, LoneGraph
from onnx_amp.graph.ops import CAST_OPS
from onnx_amp.graph.prepare import collector_paused
from onnx_amp.graph.summary import summarize
from onnx_amp.graph.walk import all_nodes
from onnx_amp.options.choices import Precision
from onnx_amp.options.declared import InspectOptions
from onnx_amp.options.values import InputRange
from onnx_amp.reports.report import Report, model_entries


def inspect(model: ModelSource, *, plan: Plan | StrPath | None = None, input_range: InputRange = None) -> Report:
    options = InspectOptions.among(locals())
    source = LoneGraph(model)
    prepared = source.prepared[LONE]
    reasons = plan_from(options.plan)
    if reasons:
        names = {node.name for node in all_nodes(prepared.model.graph)}
        # Otherwise a conversion removes only constants that it has rescaled and Casts that it has made idle.
        kept = {name: decision.op for name, decision in reasons.nodes.items() if not decision.dropped}
        lasting = (name for name, op in kept.items() if op not in CAST_OPS | {"Constant"})
        if missing := next((name for name in lasting if name not in names), None):
            raise InputError(
                f"The plan is not for {describe(model)}, which has no node '{missing}'. "
                "Give the plan that --save-plan wrote when it was converted."
            )
    report = Report(
        command="inspect",
        model=describe(model),
        files=model_entries(model=source),
        warnings=prepared.warnings,
        summary=summarize(prepared.model, count_macs(prepared)),
        plan=reasons,
    )
    input_ranges = ranges_of_inputs([prepared.model.graph], options.input_range)
    if report.summary and report.summary.precision is not Precision.FP32:
        with collector_paused():
            report.proof = Prover(Dataflow(prepared.model), None, InputAssumptions(input_ranges)).prove(None)
        report.checks.append(report.proof.check)
    return report
