"""Holds a candidate to the FP32 model's outputs, and an export to its framework's."""
