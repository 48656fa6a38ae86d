"""onnxconverter-common's conversion of the same model, judged on the same samples."""

import warnings

import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.accuracy.metrics import Budget
from onnx_amp.accuracy.reference import Reference
from onnx_amp.errors import InputError
from onnx_amp.graph.check import find_faults, new_faults
from onnx_amp.graph.cost import count_macs
from onnx_amp.graph.load import ModelSource, load, open_model
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.summary import summarize
from onnx_amp.precision import Runtime
from onnx_amp.reports.report import Report


def add_baseline(report: Report, source: ModelSource, reference: Reference, runtime: Runtime, budget: Budget) -> None:
    """Whatever becomes of the baseline, it never changes the verdict."""
    from onnxconverter_common.float16 import convert_float_to_float16

    try:
        with progress.task("Converting with onnxconverter-common"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # one for each value that it clamps
            converted = convert_float_to_float16(ir.to_proto(load(source)), keep_io_types=True)
    except Exception as error:
        report.baseline_error = f"it fails to convert the model: {type(error).__name__}: {error}"
        return
    try:
        if faults := new_faults(find_faults(open_model(converted).proto), find_faults(open_model(source).proto)):
            raise InputError(min(faults))
        prepared = prepare(converted)
        report.baseline_summary = summarize(prepared.model, count_macs(prepared, reference.ranges.shapes))
        report.baseline = reference.judge(converted, runtime, budget)
    except InputError as error:
        report.baseline_error = f"its result is invalid: {error}"
