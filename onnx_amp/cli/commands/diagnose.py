from pathlib import Path
from typing import Annotated

import typer

from onnx_amp.cli import options
from onnx_amp.cli.output import finish, protect


def command(
    reference: Annotated[Path, typer.Argument(metavar="REFERENCE.onnx", help="The FP32 model.")],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE.onnx", help="Any mixed version of it.")],
    data: options.Data,
    max_drift: options.MaxDrift = None,
    json: options.Json = None,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Find where a mixed model's drift starts, and why."""
    from onnx_amp.workflow import inputs
    from onnx_amp.workflow.diagnose import diagnose

    assert data is not None  # it has no default, so typer requires it

    protect(inputs.of_models(reference, candidate), inputs.of_data(data), json=json, markdown=markdown, html=html)
    finish(diagnose(reference, candidate, data, max_drift=max_drift), json=json, markdown=markdown, html=html)
