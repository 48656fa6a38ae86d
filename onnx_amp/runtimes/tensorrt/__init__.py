"""Builds and runs engines with TensorRT 10, 11 and RTX, through Polygraphy."""
