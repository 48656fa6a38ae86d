"""Records what went into a release, for its package and for a later comparison."""

from collections.abc import Sequence
from pathlib import Path

from onnx_amp.exporters.saved_preprocess import describe_preprocessor
from onnx_amp.graph.constants import weights_fingerprint
from onnx_amp.graph.load import load
from onnx_amp.reports.release import Ingredients
from onnx_amp.samples.keys import all_keys, joined_hash
from onnx_amp.samples.sample import Samples


def ingredients_of(graphs: Sequence[Path], samples: Samples | None) -> Ingredients:
    found = Ingredients(weights=weights_fingerprint(map(load, graphs)))
    if samples:
        keys = all_keys(samples)
        found.samples, found.items = joined_hash(keys), len(keys)
        found.preprocessing = describe_preprocessor(samples.preprocessor) if samples.preprocessor else None
    return found
