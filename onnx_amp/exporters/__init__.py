"""Exports a model from its training framework as an FP32 eval graph, and describes its preprocessing."""
