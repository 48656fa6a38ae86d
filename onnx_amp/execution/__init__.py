"""Runs a model, whether once, as a stream or generating, and observes its tensors."""
