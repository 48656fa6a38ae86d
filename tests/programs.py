"""Programs that some tests need and pip cannot install."""

import os
import shutil

import pytest


def find_program(*names):
    """A developer without it gets a skip; CI, which installs it, gets a failure."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    reason = f"{names[0]} is not on PATH; .ci/run shows how to install it"
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason)
    pytest.skip(reason)
