"""The bundled recipes, installed as onnx_amp.zoo. An editable install needs this file to find them."""
