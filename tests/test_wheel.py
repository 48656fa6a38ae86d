"""The packages are listed by hand in pyproject.toml, so a new one could be left out of the wheel."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SHIPPED_AS = {"onnx_amp": "onnx_amp", "models": "onnx_amp/zoo", "pipelines": "onnx_amp/pipelines"}


def test_the_wheel_holds_every_file_and_claims_one_import_name(tmp_path):
    source, expected = tmp_path / "source", set()  # a copy, since setuptools builds in the tree
    for folder, shipped in SHIPPED_AS.items():
        copy = shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        expected |= {f"{shipped}/{path.relative_to(copy).as_posix()}" for path in copy.rglob("*") if path.is_file()}
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)

    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        top_level = next(name for name in wheel.namelist() if name.endswith("/top_level.txt"))
        assert wheel.read(top_level).split() == [b"onnx_amp"]
