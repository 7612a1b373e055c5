"""The conformance kit."""

import json
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import Toy, assert_same, chain, parse, reasons, stock
from onnxifi_py import OnnxifiError, check_backend, load_backend, transform
from planted import Fused, NewSoftmax, Planted, Trusting

FAULTS = {
    "value": ("wrong", "wrong values"),
    "type": ("wrong", "has type float64"),
    "shape": ("wrong", "has shape"),
    "order": ("wrong", "wrong order"),
    "count": ("wrong", "1 outputs, not 2"),
    "scalar": ("wrong", "not scalar"),
    "wide": ("wrong", "wrong values"),
    "buffer": ("wrong", "reuses a buffer"),
    "input": ("wrong", "changed its input"),
    "strides": ("wrong", "non-contiguous"),
    "threads": ("wrong", "4 threads"),
    "empty": ("crashed", "zero-size"),
    "compile": ("failed to compile", "no kernel"),
    "crash": ("crashed", "Segmentation fault"),
    "hang": ("hung", "no answer in 3 s"),
}


@pytest.mark.heavy
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_blamed_on_its_op(fault):
    found = check_backend(Planted(fault), timeout=3 if fault == "hang" else 30)
    status, detail = FAULTS[fault]
    assert {(each.op, each.status) for each in found.faults} == {("Neg", status)}
    assert detail in found.faults[0].detail
    assert {each.status for each in found.outcomes if each.op == "Abs"} == {"right"}


@pytest.mark.heavy
def test_an_older_meaning_of_an_op_is_checked_unless_the_backend_names_its_opsets():
    assert [fault.case.name for fault in check_backend(NewSoftmax()).faults] == ["softmax_opset_11"]
    slightly_off = NewSoftmax(opset=21, factor=1.0005)
    assert check_backend(slightly_off).ok
    assert not check_backend(slightly_off, tolerance=1e-5).ok


@pytest.mark.heavy
def test_a_check_of_nothing_does_not_pass():
    assert not check_backend(Toy("com.example::Nothing")).ok
    with pytest.raises(OnnxifiError, match=r"claims 'Softmx'.*Did you mean 'Softmax'"):
        check_backend(Toy("Softmx"))


@pytest.mark.heavy
def test_the_reproduction_holds_the_inputs_that_failed():
    (path,) = check_backend(Planted("length"), ops="Neg").save_repro("faults")
    assert np.load(path.with_suffix(".inputs.npz"))["a"].shape == (10, 3)


@pytest.mark.heavy
def test_the_check_goes_on_after_a_crash():
    found = check_backend(Planted("crash"), ops="neg")
    assert {(o.type, o.status) for o in found.by_op_and_type} >= {
        ("float32", "crashed"),
        ("int64", "right"),
    }


@pytest.mark.heavy
def test_the_command_writes_reproducing_models_and_a_profile_of_what_works(partition):
    spec = "planted:Planted:fault=value"
    done = partition("backends", "--check", spec, "--profile", "works.toml", "--json")
    result = json.loads(done.out)
    assert (done.status, result["ok"]) == (1, False)
    (model,) = map(Path, result["repro"])
    feed, expected = (np.load(model.with_suffix(f".{k}.npz")) for k in ("inputs", "expected"))
    assert_same(stock(model).run(None, dict(feed)), list(expected.values()))
    limited = f"{spec},profile=works.toml"
    part = transform(chain("Abs", "Neg"), limited)
    assert reasons(part) == {"n1": "it is ruled out with X of float32"}
    assert part.regions[0].backend == "planted"
    done = partition("backends", "--check", limited)
    assert (done.status, done.out.splitlines()[-1]) == (0, "OK: no false claim")


class Picky(Toy):
    def compile(self, subgraph):
        run = super().compile(subgraph)
        return lambda *inputs: run(*inputs) if all(each.size for each in inputs) else 1 / 0


def test_a_profile_refuses_only_the_kind_of_case_that_failed():
    found = check_backend(Picky("Relu", "Add"))
    assert not found.ok
    found.save_profile("works.toml")
    for shape, regions in (("4", 1), ("1, 2, 3, 4", 1), ("1, 2, 1, 2, 3", 1), ("0, 3", 0)):
        assert len(transform(chain("Relu", shape=shape), "works.toml").regions) == regions


class Narrow(Toy):
    def compile(self, subgraph):
        run = super().compile(subgraph)
        ranks = {len(subgraph.shape(name)) for name in subgraph.members[-1].input}
        return run if ranks != {1, 3} else 1 / 0


def test_a_profile_tells_faults_of_an_opset_and_of_operands_from_those_of_a_rank():
    check_backend(NewSoftmax()).save_profile("softmax.toml")
    for opset in (11, 13):
        model = parse(
            "g (float[1,2,3,4] x) => (float[1,2,3,4] y) { y = Softmax<axis=3>(x) }", opset
        )
        (region,) = transform(model, "softmax.toml").regions
        assert (region.opset or opset) == 13
    check_backend(Narrow("Add")).save_profile("add.toml")
    for shape, regions in (("2,3,4", 1), ("4", 0)):
        model = parse(
            f"g (float[2,3,4] x, float[{shape}] b) => (float[2,3,4] y) {{ y = Add(x, b) }}"
        )
        assert len(transform(model, "add.toml", no_rewrite="all").regions) == regions


def test_patterns_are_checked_and_kept_in_the_profile():
    found = check_backend(Fused())
    assert found.ok
    assert {o.op for o in found.outcomes if o.status == "right"} == {"Conv", *Fused().patterns()}
    found.save_profile("works.toml")
    assert set(load_backend("works.toml").patterns()) == set(Fused().patterns())


KNOWN = "Add BitShift LSTM Resize SpaceToDepth TopK Unique".split()


@pytest.mark.heavy
@pytest.mark.slow
def test_openvinos_false_claims_are_found_and_a_profile_shuts_them_out():
    found = check_backend(Trusting(), ops=KNOWN)
    assert {fault.op for fault in found.faults} == set(KNOWN)
    assert {f.type for f in found.faults if f.op == "Add"} >= {"int64", "uint8"}
    found.save_profile("works.toml")
    limited = load_backend(Trusting(), profile="works.toml")
    again = check_backend(limited)
    assert again.ok, again
    assert {o.op for o in again.outcomes if o.status == "right"} >= {"Add", "Resize"}


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name",
    [
        "nnapi",
        pytest.param("coreml", marks=pytest.mark.slow),
        pytest.param("onnxruntime", marks=pytest.mark.slow),
        pytest.param("reference", marks=pytest.mark.slow),
        pytest.param("torch", marks=pytest.mark.slow),
        pytest.param("openvino", marks=pytest.mark.slow),
    ],
)
def test_every_bundled_backend_passes(name):
    found = check_backend(name)
    assert found.ok, found
    assert sum(each.status == "right" for each in found.outcomes) > 200


@pytest.mark.heavy
def test_openvino_passes_where_its_engine_does_not():
    found = check_backend("openvino", ops=set(KNOWN) - {"BitShift", "Unique"})
    assert found.ok, found


def test_a_backend_that_cannot_be_sent_or_loaded_is_explained(partition):
    (holding := Toy("Neg")).device = threading.Lock()
    with pytest.raises(OnnxifiError, match="at the top of a module"):
        check_backend(holding)
    done = partition("backends", "--check", "opnevino")
    assert done.status == 2
    assert "Did you mean 'openvino'" in done.err


def test_a_profile_laid_over_a_backend_never_widens_it():
    Path("wide.txt").write_text("Neg Tanh")
    model = parse(
        "g (float[4] x) => (float[4] y) { [a] a = Neg(x) [b] b = Abs(a) [c] y = Tanh(b) }"
    )
    onnx.checker.check_model(model)
    backend = Toy("Neg", "Abs")
    assert set(reasons(transform(model, load_backend(backend, profile="wide.txt")))) == {"b", "c"}
    assert set(reasons(transform(model, backend))) == {"c"}


def test_a_profiles_opset_holds_over_a_backend():
    Path("old.toml").write_text('ops = "Neg"\nopset = [9, 11]')
    assert transform(chain("Neg"), "reference:profile=old.toml").regions[0].opset == 11
