"""The manual's commands and examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import ROOT, normal, parse, with_weights
from onnxifi_py import split

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STEPS = re.compile(r"```(python|toml)\n(.*?)```|^    partition ([^\n]*)", re.DOTALL | re.MULTILINE)
NEEDS_HARDWARE = re.compile("Tensorrt|library=|cuda")
FILES = {
    "class Tiny": "tiny_backend.py",
    "class Old": "old_backend.py",
    "def compile(data": "old_engine.py",
}
FEED = {"x": normal(1, 4)}


@pytest.mark.heavy
@pytest.mark.parametrize(
    "page", [p for p in PAGES if STEPS.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_commands_and_examples_run_in_order(page, partition, monkeypatch):
    model = parse(
        "g (float[N, 4] x) => (float[N, 4] y) { m = MatMul(x, w) r = Relu(m) s = Softmax(r) y = Abs(s) }"
    )
    onnx.save(with_weights(model, w=normal(4, 4)), "model.onnx")
    np.savez("sample.npz", **FEED)
    Path("npu.toml").write_text('ops = "MatMul Relu"')
    split("model.onnx", "model.pieces", FEED)
    Path("sdk-env").symlink_to(sys.prefix)
    for module in ("tiny_backend", "old_backend"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    for language, code, command in STEPS.findall(page.read_text("utf-8")):
        if language == "toml" and "ops =" in code:
            Path("npu.toml").write_text(code)
            command = "backends npu.toml"
        for mark, file in FILES.items():
            if mark in code:
                Path(file).write_text(code)
        if "--captured" in command:
            shutil.copytree("model.pieces", "device-outputs")
        if language == "python":
            exec(code, names := {"x": FEED["x"], "feed": FEED})
            for test in (value for name, value in names.items() if name.startswith("test_")):
                test()
        elif command and not NEEDS_HARDWARE.search(command):
            done = partition(*shlex.split(command))
            assert done.status == 0, (command, done)


@pytest.mark.heavy
def test_the_readmes_first_command(partition):
    words = re.search(r"&& partition (.*)", (ROOT / "README.md").read_text("utf-8"))[1]
    done = partition(*words.split())
    assert (done.status, done.err) == (0, "")
    assert "1 region offloaded" in done.out
    assert "OK: the same answers" in done.out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = (
            re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        )
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
