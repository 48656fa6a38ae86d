"""Sample inputs, as users have them."""

from onnx_amp.accuracy.samples.sample import Sample, Samples
from onnx_amp.accuracy.samples.sources import BUILT_IN, Data, open_samples

__all__ = ["BUILT_IN", "Data", "Sample", "Samples", "open_samples"]
