"""What every InferenceSession must do just as onnxruntime's does."""

import re

import onnxruntime
import pytest

from helpers import X, assert_same

BAD_CALLS = {
    "missing": (None, {}),
    "unknown input": (None, {"x": X, "z": X}),
    "unknown output": (["z"], {"x": X}),
    "type": (None, {"x": X.astype(float)}),
    "rank": (None, {"x": X[None]}),
    "names as text": ("y", {"x": X}),
    "no dict": (None, [X]),
}


def error_of(call, *arguments):
    with pytest.raises(Exception) as caught:
        call(*arguments)
    return caught.type, re.sub("0x[0-9a-f]+", "", str(caught.value))


def assert_whole_interface(session, theirs, x=X):
    (y,) = theirs.run(None, {"x": x})
    for arguments in BAD_CALLS.values():
        assert error_of(session.run, *arguments) == error_of(theirs.run, *arguments)
    assert_same(session.run(output_names=["y"], input_feed={"x": x.tolist()}), [y])
    for get in ("get_inputs", "get_outputs"):
        ((ours,), (own,)) = (getattr(each, get)() for each in (session, theirs))
        assert isinstance(ours, onnxruntime.NodeArg)
        assert (ours.name, ours.type, ours.shape, str(ours)) == (
            own.name,
            own.type,
            own.shape,
            str(own),
        )
    assert session.get_modelmeta().graph_name == theirs.get_modelmeta().graph_name
    assert session.get_providers() == theirs.get_providers()
    assert session.get_provider_options() == theirs.get_provider_options()
    value = onnxruntime.OrtValue.ortvalue_from_numpy(x)
    assert_same(session.run_with_ort_values(None, {"x": value})[0].numpy(), y)
    for binding in (session.io_binding(), onnxruntime.IOBinding(session)):
        binding.bind_cpu_input("x", x)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [y])
    options = onnxruntime.RunOptions()
    options.terminate = True
    arguments = None, {"x": x}, options
    assert error_of(session.run, *arguments) == error_of(theirs.run, *arguments)
