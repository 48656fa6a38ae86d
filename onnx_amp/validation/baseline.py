"""Judges onnxconverter-common's conversion of the same model on the same samples."""

import warnings
from typing import NamedTuple

from onnx_amp import progress
from onnx_amp.errors import InputError
from onnx_amp.graph.check import find_faults, new_faults
from onnx_amp.graph.cost import count_macs
from onnx_amp.graph.load import load, open_model
from onnx_amp.graph.maps import to_proto
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.summary import Summary, summarize
from onnx_amp.metrics.result import Validation
from onnx_amp.validation.judge import Judge


class Baseline(NamedTuple):
    """The verdict on the baseline, or why there is none. The fields are in the order of the report's."""

    validation: Validation | None = None
    summary: Summary | None = None
    error: str | None = None


def judge_baseline(judge: Judge) -> Baseline:
    """Converts and judges the baseline. Its failure is recorded, and never changes the verdict on the candidate."""
    from onnxconverter_common.float16 import convert_float_to_float16

    reference = judge.reference
    sources = reference.driver.model.graphs
    try:
        with progress.task("Converting with onnxconverter-common"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of each value that it clamps.
            converted = {
                name: convert_float_to_float16(to_proto(load(source)), keep_io_types=True)
                for name, source in sources.items()
            }
    except Exception as error:
        return Baseline(error=f"it fails to convert the model: {type(error).__name__}: {error}")
    try:
        summaries = []
        for name, source in sources.items():
            after, before = (find_faults(open_model(model).proto) for model in (converted[name], source))
            if faults := new_faults(after, before):
                raise InputError(min(faults))
            prepared = prepare(converted[name])
            summaries.append(summarize(prepared.model, count_macs(prepared, reference.ranges[name].shapes)))
        return Baseline(reference.judge(converted, judge.runner.open, judge.budget), Summary.joined(summaries))
    except InputError as error:
        return Baseline(error=f"its result is invalid: {error}")
