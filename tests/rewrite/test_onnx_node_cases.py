"""ONNX's own node tests, converted: every operator, in every form that its authors thought of."""

import warnings
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.backend.test.case.node import collect_testcases

import onnx_amp
from onnx_amp.graph.ops import LINEAR_OPS
from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.walk import all_nodes
from onnx_amp.options.choices import Precision
from onnx_amp.rewrite.emulation import emulate
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.tuning.scorers import Accumulators, RoundingScorer
from onnx_amp.tuning.sensitivity import Sensitivity
from tests.analysis.watching import Watched

TOLERANCE = 2e-2
pytestmark = pytest.mark.slow

# O1 keeps these operators in FP32. O2 lowers them, and only samples could tell it that their numbers are so large.
DRIFTING_AT_O2 = {
    "test_softmax_large_number": "FP16 rounds the logits 10,000 to 10,003 to one number, so all four get 0.25.",
    "test_logsoftmax_large_number": "FP16 rounds the logits 10,000 to 10,003 to one number, so all four get log(0.25).",
    "test_reduce_prod_default_axes_keepdims_example": "The product of 1 to 12 is 4.8e8, which overflows FP16.",
}


class DriftError(AssertionError):
    """The converted model is valid, loads and has the same interface, but gives other numbers."""


def session(model):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


@pytest.fixture(scope="module")
def cases():
    """Those with an FP32 input that ONNX Runtime runs, with its answers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    runnable = []
    for case in collected:
        inputs = case.model.graph.input
        if all(value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for value in inputs):
            continue
        feeds = {value.name: as_feed(data) for value, data in zip(inputs, case.data_sets[0][0], strict=False)}
        try:
            with CpuRunner(case.model) as runner:
                runnable.append((case.name, case.model, feeds, runner.infer(feeds)))
        except onnx_amp.InputError:
            continue
    assert len(runnable) > 1200
    return runnable


def as_feed(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def assert_close(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    elif getattr(expected, "dtype", None) is None or expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
    else:
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        actual, expected = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
        error, size = np.linalg.norm(actual - expected), np.linalg.norm(expected)
        if not error <= TOLERANCE * size:  # This is also true of NaN.
            raise DriftError(f"The error is {error:.3g}, in an output of norm {size:.3g}.")


def check(model, feeds, expected, level):
    in_training = any(a.name == "training_mode" and a.i for node in model.graph.node for a in node.attribute)
    if in_training:
        with pytest.raises(onnx_amp.InputError, match="training graph"):
            onnx_amp.convert(model)
        return
    converted = onnx_amp.convert(model, level=level, target="onnxruntime").model
    onnx.checker.check_model(converted, full_check=True)
    session(converted)
    assert converted.graph.input == model.graph.input
    assert converted.graph.output == model.graph.output
    with CpuRunner(emulate(converted)) as runner:
        actual = runner.infer(feeds)
    for name in expected:
        assert_close(actual[name], expected[name])


def failures(cases, level):
    failed = {}
    for name, *case in cases:
        try:
            check(*case, level)
        except Exception as error:
            failed[name] = f"{type(error).__name__}: {str(error)[:200]}"
    print(f"{level}: {len(cases) - len(failed)} of {len(cases)} pass", *failed.items(), sep="\n")
    return failed


def test_all_pass_at_o1(cases):
    assert failures(cases, "O1") == {}


def test_all_pass_at_o2_but_those_known_to_drift(cases):
    failed = failures(cases, "O2")
    assert failed.keys() == DRIFTING_AT_O2.keys()
    for name, reason in DRIFTING_AT_O2.items():
        assert failed[name].startswith(DriftError.__name__), f"{name} should fail only for this reason: {reason}"


def test_no_operator_leaves_its_bound_or_its_shape(cases):
    """Each input is given the range that its case has, and then the case's own numbers as a constant."""
    wrong, bounded = [], 0
    for name, model, feeds, _ in cases:
        arrays = {key: array for key, array in feeds.items() if getattr(array, "dtype", np.dtype("O")).kind in "fiu"}
        arrays = {key: array for key, array in arrays.items() if array.size and np.isfinite(array).all()}
        ranges = [f"{key}={float(array.min())}:{float(array.max())}" for key, array in arrays.items()]
        fixed = onnx.ModelProto.FromString(model.SerializeToString())
        fixed.graph.initializer.extend(onnx.numpy_helper.from_array(array, key) for key, array in arrays.items())
        rest = [value for value in model.graph.input if value.name not in arrays]
        fixed.graph.ClearField("input")
        fixed.graph.input.extend(rest)
        fixed.ir_version = max(fixed.ir_version, 4)
        for subject, told in (model, ranges), (fixed, []):
            with Watched(subject, None, told) as watched:
                results = watched.run({value.name: feeds[value.name] for value in subject.graph.input})
                declared = {value.name: value.shape for value in watched.values.values() if value.is_graph_output()}
                # For a few pools, ONNX Runtime's shape is not the specification's.
                is_as_specified = all(shape == results[key].shape for key, shape in declared.items() if shape)
                wrong += (
                    [name] if watched.escapes(results) or (is_as_specified and watched.wrong_shapes(results)) else []
                )
                bounded += all(watched.prover.bounds.peak(value) < np.inf for value in watched.values.values())
    assert wrong == []
    assert bounded > len(cases)


def test_a_prediction_and_a_trace_take_every_operator(cases):
    """Where no rule covers a node they must say so, and never raise or give a NaN."""
    faults, predicted = {}, 0
    for name, model, feeds, _ in cases:
        graph = prepare(model).model
        nodes = all_nodes(graph.graph)
        sensitivity = Sensitivity(graph)
        storage = sensitivity.storage(Precision.FP16, dict.fromkeys(node.name for node in nodes))
        scorers = partial(scorers_of, storage, [node.name for node in nodes if node.op_type in LINEAR_OPS])
        try:
            prediction = sensitivity.predict([feeds], 1e12, scorers)
            for is_broken in False, True:
                list(sensitivity.behind_faults([feeds], storage, partial(RoundingScorer, storage), is_broken=is_broken))
            assert all(error >= 0 for errors in prediction.errors for error in errors.values())
            predicted += not prediction.blind
        except Exception as error:
            faults[name] = repr(error)
    assert not faults
    assert predicted > 0.7 * len(cases)


def scorers_of(storage, products):
    return [RoundingScorer(storage), Accumulators(products)]
