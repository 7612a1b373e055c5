"""The project works when it is installed, not only from its checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from helpers import chain

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_partition_does_its_job_outside_the_checkout(source, tmp_path):
    pip = [sys.executable, "-m", "pip"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", "dist", ROOT)
        (package,) = Path("dist").glob("*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    run(*pip, "install", "--no-deps", "--target", "site", package)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    code = "import onnxifi_py as a, onnxifi_backends as b; print(a.__file__, b.__file__)"
    assert run(sys.executable, "-c", code, env=env).count(str(tmp_path)) == 2
    assert Path("site/onnxifi_py/py.typed").exists()
    onnx.save(chain("Relu", "Tanh", "Neg"), "m.onnx")
    out = run(
        "site/bin/partition", "run", "m.onnx", "--deny", "Tanh", "--check", "--strict", env=env
    )
    assert "2 regions offloaded" in out
