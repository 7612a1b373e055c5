"""The report page, in a real browser."""

import json
import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import onnx
import pytest

import corpus
from helpers import chain, normal, parse, with_weights


def in_browser(page, script, *more):
    """What the script returns when it runs at the end of the page."""
    browser = (
        shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    )
    probe = (
        f"<script>document.body.dataset.result = JSON.stringify((() => {{ {script} }})())</script>"
    )
    Path("probe.html").write_text(Path(page).read_text() + probe)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    )
    flags += "--disable-component-update --disable-sync --user-data-dir=browser --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags.split(), *more, Path("probe.html").absolute().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    return json.loads(unescape(re.search(r'data-result="([^"]*)"', dom)[1]))


@pytest.mark.heavy
def test_the_page_draws_searches_and_opens_a_hundred_regions(partition):
    report = json.loads(
        partition(
            corpus.path("piper"),
            "-b",
            "reference",
            "--deny",
            "Sqrt,Softmax,Erf,Tanh,LeakyRelu",
            "--html",
            "p.html",
            "--json",
            "--dry-run",
        ).out
    )
    assert len(report["regions"]) >= 100
    regions, found, details = in_browser(
        "p.html",
        """
        const regions = [...document.querySelectorAll(".piece")].filter(p => p.textContent.startsWith("Region"));
        $("#search").value = "SOFTMAX denied"; $("#search").dispatchEvent(new Event("input"));
        regions[50].dispatchEvent(new Event("click"));
        return [regions.length, $("#found h2").textContent, $("#details").textContent];""",
    )
    assert regions == len(report["regions"])
    assert found == f"{sum(left['op'] == 'Softmax' for left in report['fallback'])} found"
    assert all(name in details for name in report["regions"][50]["nodes"][:500])


def test_names_stay_text_on_the_page(partition):
    name = '</script><img src=x onerror="document.title=1"><!-- {{data}} 名'
    model = chain("Neg", "Abs")
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = name
    onnx.save(model, "m.onnx")
    partition("m.onnx", "--deny", "Abs", "--html", "p.html")
    images, details = in_browser(
        "p.html", 'choose(0); return [document.images.length, $("#details").textContent];'
    )
    assert (images, details.count(name)) == (0, 2)
    assert "http://" not in Path("p.html").read_text().replace("https://", "http://")


@pytest.mark.heavy
def test_any_name_finds_its_piece_and_a_blocker_lists_its_op_alone(partition):
    model = parse("""g (float[N, 4] pixels) => (float[N, 4] y) { [n0] inner = MatMul(pixels, gains) [n1] a = Neg(inner)
        [n2] b = Softmax(a) [n3] c = Neg(b) [n4] d = LogSoftmax(c) [n5] y = Add(d, a) }""")
    onnx.save(with_weights(model, gains=normal(4, 4)), "m.onnx")
    partition("m.onnx", "--deny", "Softmax,LogSoftmax", "--html", "p.html")
    found, listed, marked, first, text, labels = in_browser(
        "p.html",
        """const chosen = name => (search(name), $(".piece.chosen text").textContent.split(" ·")[0]);
        const found = ["pixels", "inner", "gains", "n5"].map(chosen);
        [...document.querySelectorAll("#blockers tr")].find(row => row.firstChild.textContent === "Softmax").click();
        const listed = [...document.querySelectorAll("#found td:first-child")].map(cell => cell.textContent);
        search("inner"); $("#found tr[tabindex]").click();
        return [found, listed, $("#details .marked td").textContent, $("input, [tabindex]").id,
                $("#assumed").textContent + $("#largest").textContent, document.querySelectorAll(".size").length];""",
    )
    assert (found, listed, marked, first) == (
        ["Region 0"] * 3 + ["Region 2"],
        ["n2"],
        "inner",
        "search",
    )
    assert all(words in text for words in ("pixels is 1x4", "Largest regions", "Largest cuts"))
    assert labels == 5


@pytest.mark.heavy
def test_regions_inside_an_if_are_not_drawn_as_the_fallback(partition):
    partition(corpus.path("silero"), "--html", "p.html", "--dry-run")
    boxes = in_browser(
        "p.html", 'return [...document.querySelectorAll(".piece")].map(box => box.textContent);'
    )
    assert any(re.match(r"If · .* in \d+ regions inside it", box) for box in boxes)
    assert not any("Fallback · 100%" in box for box in boxes)
