import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import assert_same, chain, normal, parse, python, with_weights
from numpy_backend import Scripted
from onnxifi_backends.openvino import OpenVino
from onnxifi_py import Session, transform
from onnxifi_py.runtime import cache, store


def lengths_compiled(backend, lengths):
    session = Session(transform(chain("Neg", shape="N"), backend, strict=True))
    for length in lengths:
        assert_same(session.run(None, {"x": normal(length)}), [-normal(length)])
        session.settle()
    assert session.regions
    return [graph.output[0].type.tensor_type.shape.dim[0].dim_value for graph in backend.compiled]


def test_a_shape_that_keeps_coming_gets_its_own_form_up_to_a_bound():
    assert lengths_compiled(Scripted(), [*range(1, 600), *[16, 10] * 20]) == [0, 16, 10]
    assert lengths_compiled(Scripted(), [*range(1, 30)] * 20) == [0, 1, 2, 3, 4]


def test_a_fixed_form_that_fails_to_compile_is_not_tried_again():
    class OnlyOnce(Scripted):
        def compile(self, subgraph):
            run = super().compile(subgraph)
            assert len(self.compiled) == 1
            return run

    assert lengths_compiled(OnlyOnce(), [5] * 40) == [0, 5]


def test_a_device_of_fixed_shapes_compiles_for_each():
    backend = Scripted()
    backend.shapes = "fixed"
    assert lengths_compiled(backend, [16, 10, 16, 10, *range(1, 9), 16]) == [
        16,
        10,
        *range(1, 9),
        16,
    ]


class Counting(OpenVino):
    compiles = 0

    def compile(self, subgraph):
        self.compiles += 1
        return super().compile(subgraph)


def product(seed=0, rows=2):
    model = parse(f"g (float[{rows},64] x) => (float[{rows},64] y) {{ y = MatMul(x, w) }}")
    return with_weights(model, w=normal(64, 64, seed=seed))


def compiles(seed=0, rows=2, backend=None):
    backend = backend or Counting()
    session, x = (
        Session(transform(product(seed, rows), backend, strict=True), cache="cache"),
        normal(rows, 64),
    )
    assert_same(
        session.run(None, {"x": x}),
        [x @ normal(64, 64, seed=seed)],
        1e-4 if backend.precision == "f32" else 0.2,
    )
    return backend.compiles


@pytest.fixture
def _store_all(monkeypatch):
    monkeypatch.setattr(cache, "WORTH_STORING", 0)


@pytest.mark.usefixtures("_store_all")
class TestCache:
    @pytest.mark.filterwarnings("ignore:OpenVINO's CPU cannot compute")
    def test_only_the_same_model_on_the_same_engine_is_restored(self, monkeypatch):
        assert [compiles(), compiles(), compiles(seed=1), compiles(rows=3), compiles()] == [
            1,
            0,
            1,
            1,
            0,
        ]
        lower = Counting(precision="bf16")
        assert compiles(backend=lower) == (lower.precision == "bf16")
        monkeypatch.setattr("openvino.get_version", lambda: "another")
        assert compiles() == 1
        assert Path("cache").stat().st_mode & 0o077 == 0

    @pytest.mark.parametrize("damage", ["empty", "half", "one bit", "another entry"])
    def test_a_damaged_entry_is_replaced(self, damage):
        compiles(seed=1)
        (other,) = Path("cache").iterdir()
        compiles()
        (entry,) = set(Path("cache").iterdir()) - {other}
        data = entry.read_bytes()
        flipped = data[:9000] + bytes([data[9000] ^ 1]) + data[9001:]
        entry.write_bytes(
            {
                "empty": b"",
                "half": data[:9000],
                "one bit": flipped,
                "another entry": other.read_bytes(),
            }[damage]
        )
        assert [compiles(), compiles()] == [1, 0]

    def test_a_cache_that_cannot_be_written_is_harmless(self):
        Path("cache").write_text("a file")
        assert [compiles(), compiles()] == [1, 1]

    def test_the_entries_used_longest_ago_go_and_other_files_stay(self, monkeypatch):
        compiles()
        (entry,) = Path("cache").iterdir()
        monkeypatch.setattr(store, "MAX_BYTES", int(entry.stat().st_size * 4.5))
        Path("cache/notes.txt").write_bytes(bytes(10**6))
        assert [compiles(seed) for seed in (1, 2, 3, 0, 4, 0, 1)] == [1, 1, 1, 0, 1, 0, 1]
        assert len(os.listdir("cache")) == 5


@pytest.mark.heavy
def test_processes_can_share_a_cache():
    onnx.save(product(), "m.onnx")
    np.save("y.npy", np.ones((2, 64), np.float32) @ normal(64, 64))
    code = """if True:
        import numpy as np, onnxifi_py as o, onnxifi_py.runtime.cache as cache, pathlib
        cache.WORTH_STORING, part = 0, o.transform("m.onnx", strict=True)
        for turn in range(30):
            (y,) = o.Session(part).run(None, {"x": np.ones((2, 64), "f")})
            assert np.allclose(y, np.load("y.npy"), atol=1e-4)
            for entry in pathlib.Path("shared").glob("*.compiled") if turn % 2 == 0 else ():
                entry.unlink(missing_ok=True)"""
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: python(code, ONNXIFI_CACHE="shared"), range(3)))
    assert [run.err for run in runs if run.status] == []
    assert len(os.listdir("shared")) == 1
