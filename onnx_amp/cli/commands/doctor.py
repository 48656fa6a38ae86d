from onnx_amp.cli.options import Json
from onnx_amp.cli.output import finish


def command(json: Json = None) -> None:
    """Show versions, GPUs and what they support, and how to mend what is missing."""
    from onnx_amp.workflow.doctor import doctor

    finish(doctor(), json=json)
