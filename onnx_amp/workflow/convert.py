"""`convert`: reads the options, runs a `Conversion`, and turns a missed budget into an error."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from onnx_amp.accuracy.metrics import Budget, Metric
from onnx_amp.accuracy.runners import choose_runtime
from onnx_amp.accuracy.samples import Data, open_samples
from onnx_amp.checks import Status
from onnx_amp.errors import BudgetError, InputError
from onnx_amp.files import StrPath
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.load import ModelSource
from onnx_amp.graph.save import data_path
from onnx_amp.plan import Plan
from onnx_amp.planning.policy import Policy
from onnx_amp.precision import Runtime
from onnx_amp.workflow.assessment import announce, require_share
from onnx_amp.workflow.conversion import Conversion, ConvertResult

DEFAULT_TIME_LIMIT = 300.0
Names = str | Iterable[str] | None


def convert(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    precision: str | None = None,
    level: str | None = None,
    target: str | None = None,
    keep_ops: Names = None,
    keep_nodes: Names = None,
    lower_ops: Names = None,
    lower_nodes: Names = None,
    io: str | None = None,
    weights_only: bool | None = None,
    policy: StrPath | None = None,
    plan: Plan | StrPath | None = None,
    save_plan: StrPath | None = None,
    data: Data | None = None,
    max_drift: float | None = None,
    metric: Metric | Sequence[Metric] | None = None,
    min_share: float | None = None,
    runtime: str | None = None,
    time_limit: float | None = None,
    baseline: bool | None = None,
) -> ConvertResult:
    """Convert a path, a ModelProto or an onnx_ir.Model, which is never changed. Keywords mirror the CLI's flags.

    With `data`, the result is also validated, and repaired if it misses the budget. If it still misses,
    BudgetError carries the best result found, and `output` is not written.
    """
    rules = Policy.assemble(
        policy,
        precision=precision,
        level=level,
        target=target,
        io=io,
        weights_only=weights_only,
        keep_ops=keep_ops,
        keep_nodes=keep_nodes,
        lower_ops=lower_ops,
        lower_nodes=lower_nodes,
    )
    replayed = plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)
    rules = rules.replaying(replayed) if replayed else rules
    require_share(min_share)
    if output is not None and Path(output).is_dir():
        raise InputError(f"Cannot write {output}: it is a folder.")
    if data is None and (max_drift is not None or metric or baseline):
        raise InputError("--max-drift, --metric and --baseline need samples to measure on: give --data.")
    if time_limit is not None and not time_limit >= 0:
        raise InputError(f"--time-limit is in seconds from 0 up, not {time_limit:g}.")
    budget = Budget.parse(rules.precision, max_drift=max_drift, metric=metric)
    judge = choose_runtime(Runtime.parse(runtime or Runtime.EMULATED), target=rules.target)

    job = Conversion(model, rules, replayed)
    if output is not None:
        job.refuse_to_overwrite([output, data_path(output)], also_read=[policy, data, plan, save_plan])
    if save_plan is not None:  # it may replace the plan that is replayed
        job.refuse_to_overwrite([save_plan], also_read=[policy, data])
    if data is None:
        chosen = job.plan_without_samples()
    else:
        limit = DEFAULT_TIME_LIMIT if time_limit is None else time_limit
        chosen = job.plan_on(open_samples(data, input_specs(job.prepared.model)), budget, judge, limit, bool(baseline))
    result = job.finish(chosen, output, save_plan, min_share)
    announce(result.report)
    if failed := result.report.checks_that(Status.FAILED):
        raise BudgetError(
            f"The budget is missed, so no model was written. {failed[0].name}: {failed[0].detail}", result
        )
    return result
