"""onnxruntime's execution providers as backends, and keeping a user's own build of it."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import corpus
from helpers import ROOT, X, assert_same, chain, normal, parse, survives, with_weights
from onnxifi_backends.onnxruntime import runner
from onnxifi_backends.onnxruntime.provider import Provider
from onnxifi_py import OnnxifiError, Session, transform


def test_a_provider_is_named_in_the_file_and_its_paths_are_not():
    spec = "onnxruntime:provider=cpu,device_id=0,trt_engine_cache_path=/somewhere"
    part = survives(chain("Relu", "Neg"), spec, regions=1)
    assert part.regions[0].options == {"provider": "CPUExecutionProvider", "device_id": "0"}
    assert Session(part.model, strict=True).regions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("provider=Rknpu", "has no provider 'Rknpu'.*It has: .*CPUExecutionProvider"),
        ("provider=Azure", "has no provider"),
        ("provider=X,library=nothing.so", "nothing.so"),
        ("device_id=1", "name the provider too"),
    ],
)
def test_a_provider_that_is_not_there_is_an_error(options, message):
    with pytest.raises(OnnxifiError, match=message):
        transform(chain("Relu"), f"onnxruntime:{options}")


on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs that build's wheel"
)


def run(command, folder="."):
    """In the environment `venv`, if the test has made one."""
    here = Path("venv").absolute()
    path = f"{here}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"VIRTUAL_ENV": str(here), "PATH": path, "PYTHONPATH": ""}
    done = subprocess.run(command, shell=True, capture_output=True, text=True, env=env, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.heavy
@on_x86_linux
def test_the_readmes_install_keeps_another_build():
    run(f"uv venv --python {sys.executable} venv && uv pip install onnxruntime-webgpu")
    run(re.search(r"echo onnxruntime \|.*", (ROOT / "README.md").read_text("utf-8"))[0], ROOT)
    assert json.loads(run("partition backends --json"))["clash"] is None
    assert "WebGpuExecutionProvider" in run("partition backends onnxruntime")

    run("uv pip install onnxruntime")
    clash = json.loads(run("partition backends --json"))["clash"]
    assert clash.endswith("onnxruntime onnxruntime-webgpu && pip install onnxruntime-webgpu")
    run(clash.partition("run: ")[2].replace("pip ", "uv pip ").replace("-y ", ""))
    assert "WebGpuExecutionProvider" in run("partition backends onnxruntime")


@pytest.fixture
def webgpu(monkeypatch):
    """The plugin's spec, on Chromium's software renderer. That is chosen as a process starts."""
    plugin = pytest.importorskip("onnxruntime_ep_webgpu")
    if not (driver := Path("/usr/lib/chromium/vk_swiftshader_icd.json")).exists():
        pytest.skip("needs Chromium's Vulkan driver")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.parent))
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    return f"-b onnxruntime:provider=WebGpu,library={plugin.get_library_path()} --strict"


@pytest.mark.heavy
def test_a_provider_gets_what_it_really_takes(webgpu):
    model = parse("""g (float[2, 3, 3] x) => (float[2] y) {
        [a] a = Relu(x) [b] b = Sigmoid(a) [det] d = Det(b) [c] c = Tanh(d) [e] y = Neg(c) }""")
    onnx.save(model, "m.onnx")
    cut = json.loads(run(f"partition m.onnx {webgpu} --json"))
    assert [region["nodes"] for region in cut["regions"]] == [["a", "b"], ["c", "e"]]
    assert [(left["node"], left["reason"]) for left in cut["fallback"]] == [
        ("det", "WebGpu leaves it to the CPU")
    ]
    assert "2 regions offloaded" in run(f"partition run m.partitioned.onnx {webgpu} --check")


def test_two_fine_tunes_get_other_graph_names_since_providers_key_their_caches_by_those(
    monkeypatch,
):
    names, real = [], runner.new_session
    monkeypatch.setattr(
        runner,
        "new_session",
        lambda m, *a, **k: names.append(onnx.load_from_string(m).graph.name) or real(m, *a, **k),
    )
    for seed in (0, 0, 1):
        model = with_weights(
            parse("g (float[999] x) => (float[999] y) { y = Add(x, w) }"), w=normal(999, seed=seed)
        )
        Session(transform(model, "onnxruntime:provider=CPU"))
    assert len(set(names[:4])) == 1
    assert len(set(names)) == 2


def test_tensorrts_switches_may_be_written_as_numbers(monkeypatch):
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["TensorrtExecutionProvider"]
    )
    monkeypatch.setattr(Provider, "_check_that_it_starts", lambda _: None)
    provider = Provider(
        "Tensorrt", {"trt_fp16_enable": "1", "trt_int8_enable": "0", "device_id": "1"}
    )
    ((_, settings),) = provider.choose(onnxruntime.SessionOptions())
    assert settings == {"trt_fp16_enable": "True", "trt_int8_enable": "False", "device_id": "1"}


@pytest.mark.filterwarnings("error")  # onnxruntime warns when it discards them
def test_providers_in_the_session_options_are_kept():
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(onnxruntime.get_ep_devices()[:1], {})
    assert_same(Session(chain("Neg"), options).run(None, {"x": X}), [-X])


def test_session_may_take_the_place_of_onnxruntimes_own(monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    session = onnxruntime.InferenceSession(chain("Neg").SerializeToString())
    assert_same(session.run(None, {"x": X}), [-X])
    assert isinstance(session.program.steps[0].run._run.unguarded, runner.Runner)


@pytest.mark.heavy
def test_arithmetic_on_sizes_stays_in_a_providers_regions_on_both_sides_of_a_cut(webgpu):
    model = parse("""g (float[N, M] x) => (float[N, M] y) {
        one = Constant <value = int64 {1}> ()
        shape = Shape(x) columns = Gather(shape, one) real = Cast <to = 1> (columns)
        root = Sqrt(real) scaled = Div(x, root)
        [cut] found = NonZero(scaled) sizes = Shape(found) count = Gather(sizes, one)
        share = Cast <to = 1> (count) factor = Reciprocal(share) y = Mul(scaled, factor) }""")
    onnx.save(model, "m.onnx")
    np.save("x", x := normal(3, 4))
    done = json.loads(run(f"partition run m.onnx {webgpu} --inputs x.npy -o y.npz --json"))
    assert [(each["nodes"], each["runs"]) for each in done["stats"]["regions"]] == [(5, 1), (5, 1)]
    assert_same(np.load("y.npz")["y"], x / 2 / 12)
    onnx.save(parse("g (int64[64, 64] x) => (int64[64, 64] y) { y = Div(x, x) }"), "data.onnx")
    assert not json.loads(run(f"partition data.onnx {webgpu} --json --dry-run"))["regions"]


@pytest.mark.slow
def test_only_what_the_provider_lacks_cuts_piper(webgpu):
    cut = json.loads(run(f"partition {corpus.path('piper')} {webgpu} --json --dry-run"))
    left = {each["op"] for each in cut["fallback"]}
    assert left.isdisjoint({"Shape", "Gather", "Unsqueeze", "Concat", "ConstantOfShape"})
