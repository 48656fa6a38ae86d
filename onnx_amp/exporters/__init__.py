"""From a training framework to an FP32 eval graph."""
