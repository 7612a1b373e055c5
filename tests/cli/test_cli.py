import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import Toy, X, assert_same, chain, parse, python, stock


@pytest.fixture(autouse=True)
def _model(_in_own_folder):
    onnx.save(chain("Relu", "Tanh", "Neg", shape="N"), "m.onnx")


def test_it_reports_and_writes_beside_the_user(partition):
    done = partition("m.onnx", "--deny", "Tanh,Softmax")
    assert (done.status, done.err) == (0, "")
    assert "2 regions for openvino" in done.out
    assert "2 of 3 nodes" in done.out
    assert ["Tanh", "1", "denied"] in [line.split() for line in done.out.splitlines()]
    assert_same(
        stock("m.partitioned.onnx").run(None, {"x": X}), stock("m.onnx").run(None, {"x": X})
    )


def test_json_is_all_that_stdout_holds_and_a_dry_run_writes_nothing(partition):
    report = json.loads(partition("--deny", "Tanh", "m.onnx", "--json", "--dry-run").out)
    assert [region["nodes"] for region in report["regions"]] == [["n0"], ["n2"]]
    assert [(b["op"], b["regions_saved"]) for b in report["blockers"]] == [("Tanh", 1)]
    assert os.listdir() == ["m.onnx"]


def test_a_profiles_regions_are_called_simulated_and_names_stay_text(partition):
    model = chain("Relu")
    model.graph.node[0].name = "\x1b[31m[bold]x\n"
    onnx.save(model, "m.onnx")
    Path("ops.txt").write_text("Relu")
    out = partition("m.onnx", "-b", "ops.txt").out
    assert "simulated" in out
    assert r"\x1b[31m[bold]x\n" in out


def test_run_takes_inputs_and_saves_outputs(partition):
    np.savez("in.npz", x=X)
    partition("m.onnx", "--deny", "Tanh", "-o", "cut.onnx")
    done = partition(
        "run", "cut.onnx", "--inputs", "in.npz", "-o", "out.npz", "--check", "--strict"
    )
    assert done.status == 0
    assert "2 regions offloaded" in done.out
    assert_same(np.load("out.npz")["y"], -np.tanh(np.maximum(X, 0)))


def test_run_generates_inputs_of_the_given_shape(partition):
    report = json.loads(partition("run", "m.onnx", "--shape", "x=7", "--json").out)
    assert (report["regions"], report["outputs"][0]["shape"]) == (1, [7])


class Wrong(Toy):
    def __init__(self):
        super().__init__("Neg")

    def compile(self, subgraph):
        return lambda x: [x]


@pytest.mark.checked
@pytest.mark.filterwarnings("ignore:Backend .* wrongly")
def test_a_failed_check_exits_with_1(partition):
    done = partition("run", "m.onnx", "-b", "test_cli:Wrong", "--check")
    assert done.status == 1
    assert "MISMATCH" in done.out


def test_backends_and_version(partition):
    listed = json.loads(partition("backends", "--json").out)["backends"]
    assert {"onnxruntime", "openvino", "profile", "reference"} <= {
        b["name"] for b in listed if b["available"]
    }
    assert partition("--version").out.startswith("partition 0.")


def bad_files():
    whole = Path("m.onnx").read_bytes()
    Path("empty.onnx").touch()
    Path("short.onnx").write_bytes(whole[:-40])
    Path("text.onnx").write_text("<!DOCTYPE html><title>404</title>")
    Path("lfs.onnx").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n"
    )
    Path("ops.txt").write_text("Rleu")
    os.mkdir("folder")
    onnx.save(parse("g (float[4] x) => (float[4] y) { a = Add(x, y) y = Relu(a) }"), "cyclic.onnx")
    for name, arrays in {
        "none": {},
        "name": {"xx": X},
        "type": {"x": X.astype(int)},
        "rank": {"x": X[None, None]},
    }.items():
        np.savez(f"{name}.npz", **arrays)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("n.onnx", "n.onnx does not exist. Did you mean 'm.onnx'?"),
        ("empty.onnx", "is empty"),
        ("short.onnx", "truncated"),
        ("text.onnx", "not an ONNX model"),
        ("lfs.onnx", "git lfs pull"),
        ("n" * 300, "cannot be read"),
        ("m.onnx -o " + "n" * 300, "cannot be written"),
        ("run m.onnx --shape x=999999999999", "too large"),
        ("folder", "is a folder"),
        ("cyclic.onnx", "cycle"),
        ("m.onnx -b openvion", "Did you mean 'openvino'?"),
        ("m.onnx -b openvino:speed=9", "no option 'speed'"),
        ("m.onnx -b no.such:Backend", "No module named 'no'"),
        ("m.onnx -b npu.toml", "npu.toml cannot be read"),
        ("m.onnx -b ops.txt", "Did you mean 'Relu'?"),
        ("m.onnx --deny Sofmax", "Did you mean 'Softmax'?"),
        ("m.onnx --denny Relu", "--deny"),
        ("m.onnx -o m.onnx", "never overwritten"),
        ("m.onnx -o nowhere/out.onnx", "does not exist"),
        ("run m.onnx -o out.npz --inputs none.npz", "'x' is missing"),
        ("run m.onnx -o out.npz --inputs name.npz", "Did you mean 'x'?"),
        ("run m.onnx -o out.npz --inputs type.npz", "takes float32"),
        ("run m.onnx -o out.npz --inputs rank.npz", "shape 1x1x4"),
        ("run m.onnx --inputs ops.txt", "not an .npz or .npy file"),
        ("run m.onnx --shape x=big", "NAME=1x3x224x224"),
        ("run m.onnx --shape z=4", "no tensor 'z'"),
        ("run m.onnx --shape x=2x2", "2x2 does not fit"),
    ],
)
def test_bad_input_gets_one_message_and_status_2_and_changes_no_file(partition, words, message):
    bad_files()
    before = {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}
    done = partition(*words.split())
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert done.err.lower().count("error: ") == 1
    assert {path: path.is_file() and path.read_bytes() for path in Path().iterdir()} == before


def test_help_imports_no_engine_and_no_onnx():
    done = python("""if True:
        import atexit, sys
        heavy = {"onnx", "onnx_ir", "onnxruntime", "openvino", "numpy", "networkx"}
        atexit.register(lambda: print(sorted(heavy & sys.modules.keys())))
        from onnxifi_py.cli.main import main
        main(["--help"])""")
    assert "partition MODEL" in done.out
    assert done.out.endswith("[]\n")


@pytest.mark.heavy
def test_telemetry_is_off_before_any_engine_is_imported():
    done = python(
        """if True:
        import os, sys
        def watch(event, details):
            if event == "import" and details[0] in ("onnxruntime", "openvino"):
                print(details[0], os.environ["ORT_DISABLE_TELEMETRY"], os.environ["OPENVINO_TELEMETRY_OPTOUT"])
            if event in ("socket.connect", "socket.getaddrinfo"):
                os._exit(7)
        sys.addaudithook(watch)
        from onnxifi_py.cli.main import main
        main(["run", "m.onnx", "--check"])""",
        ORT_DISABLE_TELEMETRY=None,
        OPENVINO_TELEMETRY_OPTOUT=None,
    )
    assert done.status == 0, done.err
    assert {"onnxruntime 1 1", "openvino 1 1"} <= set(done.out.splitlines())


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal_and_leaves_stdout_alone():
    screen, terminal = os.openpty()
    command = [
        sys.executable,
        "-c",
        "from onnxifi_py.cli.main import main; main()",
        "m.onnx",
        "--json",
    ]
    env = os.environ | {"TERM": "xterm"}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=env, check=True)
    assert json.loads(done.stdout)["regions"]
    assert b"Ranking the blockers" in os.read(screen, 1 << 16)
