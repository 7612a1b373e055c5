"""onnxruntime's execution providers as backends, and keeping a user's own build of it."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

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


@pytest.mark.heavy
@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 14),
    reason="needs that build's wheel",
)
def test_the_readmes_install_keeps_the_openvino_build_whose_provider_then_works(tmp_path):
    path = f"{tmp_path}/venv/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"VIRTUAL_ENV": f"{tmp_path}/venv", "PATH": path, "PYTHONPATH": ""}

    def run(command, folder="."):
        done = subprocess.run(
            command, shell=True, capture_output=True, text=True, env=env, cwd=folder
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(f"uv venv --python {sys.executable} venv && uv pip install onnxruntime-openvino")
    run(re.search(r"echo onnxruntime \|.*", (ROOT / "README.md").read_text("utf-8"))[0], ROOT)
    assert json.loads(run("partition backends --json"))["clash"] is None

    spec = "-b onnxruntime:provider=OpenVINOExecutionProvider,device_type=CPU --strict"
    model = parse("""g (float[2, 3, 3] x) => (float[2] y) {
        [a] a = Relu(x) [b] b = Sigmoid(a) [det] d = Det(b) [c] c = Tanh(d) [e] y = Neg(c) }""")
    onnx.save(model, "m.onnx")
    cut = json.loads(run(f"partition m.onnx {spec} --json"))
    assert [region["nodes"] for region in cut["regions"]] == [["a", "b"], ["c", "e"]]
    assert [(left["node"], left["reason"]) for left in cut["fallback"]] == [
        ("det", "OpenVINO leaves it to the CPU")
    ]
    assert "2 regions offloaded" in run("partition run m.partitioned.onnx --check --strict")
    inputs = f"--inputs {corpus.CACHE}/resnet50.0.npz"
    out = run(f"partition run {corpus.path('resnet50')} {spec} {inputs} --check")
    assert "1 region offloaded" in out
    assert "OK: the same answers" in out

    run("uv pip install onnxruntime")
    clash = json.loads(run("partition backends --json"))["clash"]
    assert clash.endswith("onnxruntime onnxruntime-openvino && pip install onnxruntime-openvino")
    run(clash.partition("run: ")[2].replace("pip ", "uv pip ").replace("-y ", ""))
    assert "OpenVINOExecutionProvider" in run("partition backends onnxruntime")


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


@pytest.mark.slow
def test_webgpu_keeps_arithmetic_on_sizes_in_its_regions_on_both_sides_of_a_cut():
    plugin = pytest.importorskip("onnxruntime_ep_webgpu")
    spec = f"onnxruntime:provider=WebGpu,library={plugin.get_library_path()}"
    model = parse("""g (float[N, M] x) => (float[N, M] y) {
        one = Constant <value = int64 {1}> ()
        shape = Shape(x) columns = Gather(shape, one) real = Cast <to = 1> (columns)
        root = Sqrt(real) scaled = Div(x, root)
        [cut] found = NonZero(scaled) sizes = Shape(found) count = Gather(sizes, one)
        share = Cast <to = 1> (count) factor = Reciprocal(share) y = Mul(scaled, factor) }""")
    part = transform(model, spec, strict=True)
    assert [left.node for left in part.fallback] == ["cut"]
    session, x = Session(part, strict=True), normal(3, 4)
    assert_same(session.run(None, {"x": x}), [x / 2 / 12])
    assert all(region["runs"] for region in session.stats()["regions"])
    left = {each.op for each in transform(corpus.path("piper"), spec).fallback}
    assert left.isdisjoint({"Shape", "Gather", "Unsqueeze", "Concat", "ConstantOfShape"})
