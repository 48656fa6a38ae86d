import numpy as np

from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.load import load
from onnx_amp.samples.keys import all_keys
from onnx_amp.samples.sources import open_samples
from tests.graphs import normal, parse

ROWS, LABELS = normal(10, 4), np.arange(10) % 3


def keys(shape="n,4", batch_size=8, **arrays):
    inputs = input_specs(load(parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}")))
    return all_keys(open_samples({"x": ROWS, **arrays}, inputs, batch_size=batch_size))


def test_an_item_keeps_its_key_in_any_batch():
    for given in {}, {"labels": LABELS}:
        assert len(set(keys(**given))) == len(ROWS)
        assert keys(**given) == keys(batch_size=3, **given) == keys("1,4", **given) == keys("5,4", **given)


def test_one_value_or_one_label_changes_one_key():
    nudged, relabelled = ROWS.copy(), LABELS.copy()
    nudged[4, 0], relabelled[4] = np.nextafter(ROWS[4, 0], 9), 0
    for changed in keys(x=nudged, labels=LABELS), keys(labels=relabelled):
        assert np.flatnonzero(np.array(changed) != keys(labels=LABELS)).tolist() == [4]
