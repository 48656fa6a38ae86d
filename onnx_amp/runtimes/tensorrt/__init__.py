"""TensorRT 10, 11 and RTX, through Polygraphy."""
