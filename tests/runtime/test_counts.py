"""What really ran is counted, and no check passes on the fallback's work."""

import json
import sys
from pathlib import Path

import onnx
import pytest

from helpers import Toy, X, assert_same, chain, counts, parse, placed, python
from onnxifi_py import (
    DeclinedError,
    OnnxifiError,
    OnnxifiWarning,
    Session,
    check_backend,
    load_backend,
    split,
    transform,
    verify,
)


class Idle(Toy):
    """It declines the runs of Neg."""

    def __init__(self):
        super().__init__("Abs", "Neg")

    def compile(self, subgraph):
        run = super().compile(subgraph)

        def decline(*inputs):
            raise DeclinedError("not today")

        return decline if subgraph.model.graph.node[0].op_type == "Neg" else run


class Quitter(Idle):
    def compile(self, subgraph):
        sys.exit(0)


IDLE = "test_counts:Idle"


@pytest.mark.declines
def test_each_regions_runs_are_counted_where_they_were_computed():
    session = Session(transform(chain("Abs", "Tanh", "Neg"), Idle(), strict=True))
    for _ in range(3):
        session.run(None, {"x": X})
    assert counts(session) == [(3, 0), (0, 3)]
    assert (
        session.stats()["regions"][1].items() >= {"backend": "toy", "reason": "not today"}.items()
    )


@pytest.mark.declines
@pytest.mark.parametrize("command", [["verify"], ["run", "--check"], ["bench", "--seconds", "0"]])
def test_a_region_that_never_computed_is_named(command, partition):
    onnx.save(chain("Abs", "Tanh", "Neg"), "m.onnx")
    done = partition(*command, "m.onnx", "-b", IDLE)
    assert done.status == (0 if "bench" in command else 1)
    assert any("Region 1" in line and "never computed" in line for line in done.out.splitlines())


@pytest.mark.heavy
def test_the_kit_fails_an_op_that_never_computed():
    assert {(each.op, each.status) for each in check_backend(IDLE).faults} == {
        ("Neg", "never computed")
    }


def test_a_plugin_that_exits_does_not_pass(partition):
    assert "sys.exit(0)" in verify(transform(chain("Neg"), Quitter())).faults[0].problem
    onnx.save(chain("Neg"), "m.onnx")
    assert partition("verify", "m.onnx", "-b", "test_counts:Quitter").status == 1
    assert partition("run", "m.onnx", "-b", "test_counts:Quitter").status == 2


@pytest.mark.heavy
def test_a_plugin_that_prints_does_not_spoil_the_json():
    onnx.save(chain("Neg"), "m.onnx")
    Path("loud.py").write_text("""if True:
        import ctypes, os, sys
        from onnxifi_backends.reference import Reference
        sys.path.append("its own")
        class Loud(Reference):
            def compile(self, subgraph):
                print("Python", "its own" in sys.path), os.write(1, b"raw"), ctypes.CDLL(None).puts(b"C")
                return super().compile(subgraph)""")
    done = python(
        "from onnxifi_py.cli.main import main; main('verify m.onnx -b loud:Loud --json'.split())"
    )
    assert json.loads(done.out)["ok"]
    assert all(word in done.err for word in ("Python True", "raw", "C\n"))


def test_a_fingerprint_that_raises_costs_only_the_cache():
    class Forgetful(Toy):
        def fingerprint(self):
            raise OSError("no driver version")

    backend = Forgetful("Neg")
    before = set(vars(load_backend(backend)))
    session = Session(transform(chain("Neg"), backend, strict=True), cache="cache")
    assert_same(session.run(None, {"x": X}), [-X])
    assert (counts(session), set(vars(backend))) == ([(1, 0)], before)


@pytest.mark.heavy
def test_a_fix_to_a_backend_outdates_its_cache_entries():
    onnx.save(chain("Neg"), "m.onnx")
    plugin = """if True:
        import pickle, time, onnxifi_py
        class Fixed(onnxifi_py.Backend):
            supported_ops, fingerprint = lambda _: ["Neg"], lambda _: "1"
            compile = lambda self, _: time.sleep(0.05) or self.restore(b"%d")
            dump = lambda self, run: run.data
            def restore(self, data):
                run = lambda x: [x * int(bytes(data))]
                run.data = data
                return run"""
    code = """import numpy as np, onnxifi_py as o
session = o.Session(o.transform("m.onnx", "fixed:Fixed"), cache="cache", check="never")
print(*session.run(None, {"x": np.ones(4, "f")})[0][:1])"""
    for factor in (7, -1):
        Path("fixed.py").write_text(plugin % factor)
        assert float(python(code).out) == factor
    assert len([*Path("cache").iterdir()]) == 2


def test_an_exception_in_why_not_at_cut_is_the_backends_failure():
    class Broken(Toy):
        def why_not_at_cut(self, value):
            raise KeyError("strings")

    model = parse(
        "g (string[2] s, float[4] x) => (string[2] t, float[4] y) { t = Identity(s) [n] y = Neg(x) }"
    )
    with pytest.warns(OnnxifiWarning, match="failed when asked"):
        assert placed(transform(model, Broken("Identity", "Neg"))) == [["n"]]
    with pytest.raises(OnnxifiError, match="failed when asked"):
        transform(model, Broken("Identity", "Neg"), strict=True)


def test_a_cycle_of_offload_nodes_beside_a_quantised_unit_is_an_error():
    model = parse("""g (float[4] x) => (float[4] y, float[4] e) <float s = {1}> {
        a = Neg(x) t = Tanh(a) y = Neg(t)
        q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) r = Relu(d) p = QuantizeLinear(r, s)
        e = DequantizeLinear(p, s) }""")
    saved = transform(model, Toy("Neg")).model
    first, second = saved.functions
    calls = [node for node in saved.graph.node if node.domain]
    for field in ("input", "output", "node"):
        getattr(first, field).extend(getattr(second, field))
    for field in ("input", "output"):
        getattr(calls[0], field).extend(getattr(calls[1], field))
    del first.input[:]
    first.input.extend(calls[0].input)
    saved.graph.node.remove(calls[1])
    for use in (lambda: Session(saved, backends=Toy("Neg")), lambda: split(saved, "pieces")):
        with pytest.raises(OnnxifiError, match="cycle"):
            use()


def test_converting_a_softmax_leaves_no_other_node_behind():
    class Newer(Toy):
        opset = (13, 21)

    model = parse(
        """g (float[N,4] x) => (float[?,?] y, float[N,4] p) <int64[1] zero = {0}, int64[1] rest = {-1}> {
        p = Softmax(x) s = Shape(x) f = Cast<to=1>(s) i = Cast<to=7>(f) n = Slice(i, zero, rest)
        to = Concat<axis=0>(n, rest) r = Reshape(x, to) [late] y = Neg(r) }""",
        opset=11,
    )
    assert not {left.op for left in transform(model, Newer("Softmax", "Neg")).fallback} & {
        "Neg",
        "Softmax",
    }
