"""Samples, models and terminals as users have them."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import X, assert_same, chain, parse

PAIR = parse("g (float[4] x, int64[1] n) => (float[1] y) { a = Neg(x) y = Gather(a, n) }")
MAIN = [sys.executable, "-c", "from onnxifi_py.cli.main import main; main()"]


def result(partition, *words):
    done = partition("run", *words, "-o", "out.npz", "--check")
    assert done.status == 0, done
    return np.load("out.npz")["y"]


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "x", [X, X.astype(np.float64), np.stack([X, 2 * X])], ids=["plain", "float64", "stacked"]
)
def test_an_unnamed_array_is_the_only_input(partition, save, x):
    onnx.save(chain("Neg"), "m.onnx")
    save("x", x)
    assert_same(result(partition, "m.onnx", "--inputs", next(Path().glob("x.np?"))), -x.astype("f"))


@pytest.mark.parametrize("names", [("x", "n"), ("", "")])
def test_onnxs_test_data(partition, names):
    onnx.save(PAIR, "m.onnx")
    for number in (0, 2, 10):
        (folder := Path(f"data/test_data_set_{number}")).mkdir(parents=True)
        for place, array in enumerate([X * number, np.int32([3])]):
            onnx.save_tensor(
                onnx.numpy_helper.from_array(array, names[place]), folder / f"input_{place}.pb"
            )
    assert result(partition, "m.onnx", "--inputs", "data").tolist() == [[0], [-4], [-20]]
    assert result(partition, "m.onnx", "--inputs", folder).tolist() == [-20]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X}, "without a name, but the model takes x, n"),
        ({"x": X.astype(float) * 1e300, "n": [0]}, "float64, but the model takes float32"),
        ({"x": X, "n": [0.5]}, "float64, but the model takes int64"),
    ],
)
def test_a_sample_that_could_mean_something_else_is_refused(partition, arrays, message):
    onnx.save(PAIR, "m.onnx")
    np.savez("x.npz", **arrays)
    done = partition("run", "m.onnx", "--inputs", "x.npz")
    assert (done.status, message in done.err) == (2, True), done


@pytest.mark.filterwarnings("ignore:The onnxtxt")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
def test_models_in_text_forms(partition, suffix):
    onnx.save(chain("Neg"), path := Path(f"a, b{suffix}"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    np.save("x.npy", X)
    assert_same(result(partition, path, "--inputs", "x.npy"), -X)
    path.write_text("{ nonsense")
    assert "is not a model in ONNX's" in partition(path).err


@pytest.mark.parametrize(
    ("data", "message"),
    [(gzip.compress(b"x"), "compressed with gzip"), (b"\x14\0\0\0ORTM....", ".ort format")],
)
def test_a_file_of_another_kind_is_named(partition, data, message):
    Path("m.onnx").write_bytes(data)
    assert message in partition("m.onnx").err


def test_commas_in_paths(partition):
    (folder := Path("a,b=c")).mkdir()
    onnx.save(chain("Neg", "Abs"), folder / "m,1.onnx")
    (folder / "n,pu.toml").write_text('ops = "Neg"')
    Path("x,y.toml").write_text('ops = "Neg"')
    for spec in (
        folder / "n,pu.toml",
        "openvino:profile=x,y.toml",
    ):
        done = partition(folder / "m,1.onnx", "-b", spec, "-o", folder / "o,ut.onnx", "--json")
        assert json.loads(done.out)["totals"]["nodes_offloaded"] == 1, done
    ambiguous = partition(folder / "m,1.onnx", "-b", f"openvino:profile={folder}/n,pu.toml")
    assert (ambiguous.status, "no option 'b'" in ambiguous.err) == (2, True)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "shell", ['PYTHONIOENCODING=ascii "$@"', '"$@" >&-', '"$@" --json >&- 2>&-', '"$@" | true']
)
def test_a_terminal_that_cannot_take_the_report_gives_no_traceback(shell):
    model = chain("Neg", "Abs")
    model.graph.node[0].name = "\u540d\u524d"
    onnx.save(model, "m.onnx")
    done = subprocess.run(
        ["sh", "-c", shell, "sh", *MAIN, "m.onnx"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr, Path("m.partitioned.onnx").exists()) == (0, "", True)


def test_a_batch_and_a_folder_are_samples_for_a_model_that_takes_one(partition):
    onnx.save(chain("Neg", shape="1, 4"), "m.onnx")
    batch = np.stack([X, 2 * X, 3 * X])
    np.save("batch", batch)
    Path("folder").mkdir()
    for number, row in zip((1, 2, 10), batch, strict=True):
        np.save(f"folder/{number}", row[None])
    for given in ("batch.npy", "folder"):
        assert_same(result(partition, "m.onnx", "--inputs", given), -batch[:, None])
