"""Reads sample inputs in the forms that users have them, and derives stress inputs from them."""

from onnx_amp.samples.sample import Sample, Samples
from onnx_amp.samples.sources import BATCH_SIZE, BUILT_IN, Data, open_samples, require_data, sample_files

__all__ = ["BATCH_SIZE", "BUILT_IN", "Data", "Sample", "Samples", "open_samples", "require_data", "sample_files"]
