"""A key-value cache stays in the backend's memory from step to step."""

import numpy as np
import pytest

from helpers import assert_same, normal, parse, stock
from onnxifi_backends.onnxruntime import provider
from onnxifi_py import DeviceTensor, Session, transform

MERGED = parse(
    """g (float[1, 4] x, float[T, 4] past, bool[1] cached) => (float[1, 4] y, float[U, 4] present) {
    y, present = If(cached) <
        then_branch = step () => (float[1, 4] a, float[U, 4] longer) {
            k = Tanh(x) longer = Concat<axis = 0>(past, k) m = ReduceMean<axes = [0]>(longer) a = Sin(m)
        },
        else_branch = prompt () => (float[1, 4] b, float[U, 4] first) { first = Tanh(x) b = Sin(first) }
    > }""",
    opset=17,
)


@pytest.mark.parametrize("deny", [(), "Sin"], ids=str)
@pytest.mark.parametrize("backend", ["onnxruntime:provider=CPU", "torch:device=cpu"])
def test_through_a_merged_decoders_if(backend, deny, monkeypatch):
    monkeypatch.setitem(provider.MEMORIES, "CPU", "cpu")
    session = Session(transform(MERGED, backend, deny=deny), strict=True, device_outputs="present*")
    past = right = np.zeros((1, 4), np.float32)
    for step in range(4):
        feed = {"x": normal(1, 4, seed=step), "cached": np.array([step > 0])}
        y, past = session.run(None, feed | {"past": past})
        expected, right = stock(MERGED).run(None, feed | {"past": right})
        assert (type(y), type(past)) == (np.ndarray, DeviceTensor)
        assert_same([y, np.asarray(past)], [expected, right])
        past = DeviceTensor(past.value, past.dtype, past.shape, lambda _: pytest.fail("downloaded"))
    assert all(
        region["runs"] and not region["fallback_runs"] for region in session.stats()["regions"]
    )
    plain = Session(transform(MERGED, backend, deny=deny), strict=True)
    assert_same(
        plain.run(None, feed | {"past": right}), stock(MERGED).run(None, feed | {"past": right})
    )
