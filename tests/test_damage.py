"""A damaged file ends in a result or an OnnxifiError: no traceback, hang, crash or stray file."""

import subprocess
import sys
from pathlib import Path

import pytest

QUICK = {"models": 200, "profiles": 150, "manifests": 150, "caches": 15}


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")
@pytest.mark.parametrize("times", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", QUICK)
def test_damage(kind, times):
    command = [
        sys.executable,
        Path(__file__).with_name("damage.py"),
        kind,
        "0",
        str(times * QUICK[kind]),
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.stdout == ""
    assert done.returncode == 0, f"seed {Path('seed').read_text()}: {done.stderr[-2000:]}"
