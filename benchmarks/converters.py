"""One peer's conversion, as its own documentation has it, with input and output types kept.

python benchmarks/converters.py PEER SOURCE OUTPUT [SAMPLES.npz]

The peers int8 and fp8 are ModelOpt's quantiser, whose samples are a folder of .npz files.
"""

import contextlib
import sys
import tempfile
from pathlib import Path


def quantise(kind: str, source: str, output: str, samples: str) -> None:
    import numpy as np
    from modelopt.onnx.quantization import quantize
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):
        def __init__(self) -> None:
            self.rewind()

        def rewind(self) -> None:
            self.batches = (dict(np.load(path)) for path in sorted(Path(samples).iterdir()))

        def get_next(self) -> dict | None:
            return next(self.batches, None)

        def get_first(self) -> dict | None:
            return Reader().get_next()

    quantize(source, kind, calibration_data_reader=Reader(), calibration_eps=["cpu"], output_path=output)


def pack(peer: str, source: str, output: str) -> None:
    """Rounds weights to 4 bits, in symmetric blocks of 64, and leaves the rest in FP32."""
    import numpy as np
    import onnx

    model = onnx.load(source)
    if peer == "matmulnbits":
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        # With its table in 4 bits too, the file is about as large as ours.
        quantiser = MatMulNBitsQuantizer(
            model, block_size=64, is_symmetric=True, op_types_to_quantize=("MatMul", "Gather")
        )
        quantiser.process()
        model = quantiser.model.model
    else:  # This is the yardstick and no converter: it stores the rounded weights as floats.
        *layers, _last = (node for node in model.graph.node if node.op_type == "MatMul")  # We give that one 8 bits.
        weights = {node.input[1] for node in layers}
        for tensor in (each for each in model.graph.initializer if each.name in weights):
            blocks = onnx.numpy_helper.to_array(tensor).reshape(-1, 64, tensor.dims[1])
            scales = np.abs(blocks).max(1, keepdims=True) / 7 + np.float32(1e-30)
            tensor.raw_data = (np.rint(blocks / scales) * scales).tobytes()
    onnx.save(model, output)


def main(peer: str, source: str, output: str, samples: str | None = None) -> None:
    import onnx

    large = sum(path.stat().st_size for path in Path(source).parent.glob(f"{Path(source).name}*")) >= 2**31
    if peer == "autocast":
        from modelopt.onnx.autocast import convert_to_mixed_precision

        model = convert_to_mixed_precision(source, keep_io_types=True, calibration_data=samples)
    elif peer == "occ":
        from onnxconverter_common.float16 import convert_float_to_float16

        model = convert_float_to_float16(onnx.load(source), keep_io_types=True, disable_shape_infer=large)
    else:
        from onnxruntime.transformers.float16 import convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = convert_float_to_float16(onnx.load(source), keep_io_types=True, disable_shape_infer=large)
        OnnxModel(model).topological_sort()  # the converter leaves its Casts at the end
    onnx.save(model, output, save_as_external_data=large, location=f"{Path(output).name}.data")


if __name__ == "__main__":
    paths = [str(Path(argument).absolute()) for argument in sys.argv[2:]]
    # ModelOpt leaves a copy of the weights in the current folder.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        jobs = {"int8": quantise, "fp8": quantise, "matmulnbits": pack, "nearest": pack}
        jobs.get(sys.argv[1], main)(sys.argv[1], *paths)
