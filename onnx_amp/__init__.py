"""Mixed-precision ONNX conversion for TensorRT: valid, within budget, and able to say why."""

__version__ = "0.1.0"
