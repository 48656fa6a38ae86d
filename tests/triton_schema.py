"""Reads a config.pbtxt with Triton's own protobuf schema, from tritonclient."""

import importlib.metadata
import runpy
from functools import cache

from google.protobuf import text_format


@cache
def _model_config():
    # Importing tritonclient.grpc would need grpcio, and the schema does not.
    path = importlib.metadata.distribution("tritonclient").locate_file("tritonclient/grpc/model_config_pb2.py")
    return runpy.run_path(str(path))["ModelConfig"]


def parse_config(text):
    return text_format.Parse(text, _model_config()())
