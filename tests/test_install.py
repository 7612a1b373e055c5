"""The project works when it is installed, not only from its checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import corpus
from helpers import ROOT, chain

pytestmark = pytest.mark.heavy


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


def test_the_example_plugin_installs_and_a_broken_one_harms_no_other(tmp_path):
    plugin = ROOT / "docs/example-plugin"
    assert sum(len(file.read_text().splitlines()) for file in plugin.glob("*.*")) < 60
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", plugin)
    (broken := Path("site/broken-1.dist-info")).mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("[onnxifi_py.backends]\nbroken = vendor_sdk:Npu\n")
    command = Path(sys.executable).with_name("partition")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert "No module named 'vendor_sdk'" in run(command, "backends", env=env)
    assert "OK: no false claim" in run(
        command, "backends", "--check", "tiny", "--ops", "Tanh", env=env
    )
    out = run(command, "run", corpus.path("minilm"), "-b", "tiny", "--check", "--strict", env=env)
    assert re.search(r"\d\d regions offloaded", out)
    assert "OK: the same answers" in out
