"""Reading, normalising, describing and writing ONNX graphs."""
