"""Pieces as a device wants them: their ports, their samples and the vendor's files."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import Toy, X, assert_same, chain, normal, parse, placed, reasons, stock, with_weights
from onnxifi_py import OnnxifiError, Session, compile_model, split, transform, verify_captured

FEED = {"x": normal(1, 3, 4, 5)}
MODEL = with_weights(
    parse("""g (float[1, 3, 4, 5] x) => (float[1, 2, 4, 5] y)
    <float s = {0.05}, uint8 z = {120}, float t = {0.1}, uint8 u = {100}, float k = {0.02}> {
    [q] a = QuantizeLinear(x, s, z) [d] b = DequantizeLinear(a, s, z) v = DequantizeLinear(w, k)
    [conv] c = Conv(b, v) [q2] e = QuantizeLinear(c, t, u) [d2] y = DequantizeLinear(e, t, u) }"""),
    w=np.array([[40, -20, 7], [3, 60, -50]], np.int8).reshape(2, 3, 1, 1),
)


def cut(*lines):
    ops = 'ops = "Conv QuantizeLinear DequantizeLinear"\nport_types = ["uint8"]'
    Path("npu.toml").write_text("\n".join([ops, *lines]))
    return transform(MODEL, "npu.toml")


def test_the_outer_quantize_and_dequantize_stay_on_the_host():
    part = cut()
    assert (placed(part), [*reasons(part)]) == ([["d", "conv", "q2"]], ["q", "d2"])


@pytest.mark.parametrize(("layout", "shape"), [("NCHW", [1, 3, 4, 5]), ("nhwc", [1, 4, 5, 3])])
@pytest.mark.parametrize("saved", [False, True])
def test_the_manifest_gives_scale_zero_point_and_layout(layout, shape, saved):
    part = cut(f'port_layout = "{layout}"')
    pieces, values = split(part.model if saved else part, "pieces")["pieces"], dict(FEED)
    ((given,), (result,)) = pieces[1]["inputs"], pieces[1]["outputs"]
    assert (given["shape"], given["layout"], given["zero_point"]) == (shape, layout.upper(), 120)
    assert (given["scale"], result["scale"]) == pytest.approx((0.05, 0.1))
    for piece in pieces:
        results = stock(f"pieces/{piece['file']}").run(
            None, {p["name"]: values[p["name"]] for p in piece["inputs"]}
        )
        values |= zip((port["name"] for port in piece["outputs"]), results, strict=True)
    assert_same([values["y"]], stock(MODEL).run(None, FEED))


@pytest.mark.parametrize("kind", ["npy", "raw"])
@pytest.mark.parametrize("form", ["codes", "floats", "wrong", "short"])
def test_a_devices_tool_reads_the_list_and_its_outputs_are_checked(kind, form):
    piece = split(cut(), "pieces", [FEED, {"x": -FEED["x"]}], sample_format=kind)["pieces"][1]
    Path("device").mkdir()
    lines = Path("pieces", piece["lists"]["inputs"]).read_text().splitlines()
    for number, file in enumerate(Path("pieces", line) for line in lines):
        codes = np.load(file) if kind == "npy" else np.fromfile(file, np.uint8).reshape(1, 3, 4, 5)
        (y,) = stock("pieces/piece_1.onnx").run(None, {"a": codes})
        y = {"codes": y, "floats": (y - np.float32(100)) / 10, "wrong": y + 9, "short": y[0, 0]}[
            form
        ]
        np.save(f"device/{number}.npy", y) if kind == "npy" else y.tofile(f"device/{number}.raw")
    Path("device/piece_1.outputs.txt").write_bytes(
        f"\ufeff0.{kind}\r\n\r\ne:=1.{kind}\r\n".encode()
    )
    if (form, kind) == ("short", "raw"):
        with pytest.raises(OnnxifiError, match="holds 20 bytes"):
            verify_captured("pieces", "device")
    else:
        assert verify_captured("pieces", "device").ok == (form in ("codes", "floats"))
    assert split(cut(), "pieces")["pieces"][1]["samples"] == []  # it knows those files as its own


class Vendor(Toy):
    takes_idle_regions = False

    def precompile(self, subgraph):
        return {".blob": " ".join(node.op_type for node in subgraph.members).encode()}


def test_split_puts_the_vendors_file_beside_each_piece():
    part = transform(chain("Relu", "Neg", "Sin", "Relu"), Vendor("Relu", "Neg"))
    split(part, "pieces", compile=True)
    pieces = json.loads(Path("pieces/manifest.json").read_text())["pieces"]
    files = [name for piece in pieces for name in piece.get("compiled", ())]
    assert [Path("pieces", name).read_text() for name in files] == ["Relu Neg", "Relu"]
    with pytest.raises(OnnxifiError, match="split --compile"):
        compile_model(part, "out.onnx")


@pytest.mark.parametrize(
    ("backend", "said"),
    [(Toy("Relu"), "cannot precompile"), ("onnxruntime", "does not precompile")],
)
def test_a_backend_that_cannot_precompile_writes_nothing(backend, said):
    part = transform(chain("Relu"), backend)
    with pytest.raises(OnnxifiError, match=said):
        split(part, "pieces", compile=True)
    with pytest.raises(OnnxifiError, match=said):
        compile_model(part, "out.onnx", {"x": X})
    assert not [*Path().iterdir()]


def test_a_region_that_only_moves_data_is_not_taken():
    part = transform(chain("Transpose", "Sin", "Transpose", "Relu"), Vendor("Transpose", "Relu"))
    assert placed(part) == [["n2", "n3"]]
    assert reasons(part)["n0"] == "its region would only move data"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ('embed_mode = 1, ep_cache_context = "code"', "only for a backend that you name"),
        ('embed_mode = 0, ep_cache_context = "../code.bin"', "outside the model's folder"),
        ('embed_mode = 0, ep_cache_context = "code.bin"', "missing"),
    ],
)
def test_a_file_cannot_have_code_loaded(code, said):
    text = f'g (float[4] x) => (float[4] y) {{ y = com.microsoft.EPContext<source = "QNN", {code}>(x) }}'
    onnx.save(parse(text, domains=["com.microsoft"]), "model.onnx")
    with pytest.raises(OnnxifiError, match=said):
        Session("model.onnx")
