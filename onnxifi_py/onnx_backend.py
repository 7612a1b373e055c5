"""The standard `onnx.backend` interface, so that ONNX's own test suite can drive us."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from onnxifi_py.backend.discovery import Spec
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.partition.transform import transform
from onnxifi_py.runtime.session import Session


class Prepared(BackendRep):
    """A model that is cut and compiled."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a list in the model's order, or the only input."""
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
            source = self.session.source
            required = source.required_inputs
            names = required if len(values) <= len(required) else source.graph.inputs
            if len(values) > len(names):
                raise OnnxifiError(f"The model takes {len(names)} inputs, not {len(values)}.")
            inputs = dict(zip(names, values, strict=False))
        outputs = namedtupledict("Outputs", self.session.source.graph.outputs)
        return outputs(*self.session.run(None, inputs))


def supports_device(device: str) -> bool:
    """Arrays come and go on the CPU. A backend's own device is an option in its spec."""
    return device.partition(":")[0].upper() == "CPU"


def prepare(
    model: onnx.ModelProto,
    device: str = "CPU",
    backend: Spec | Iterable[Spec] = "openvino",
    *,
    deny: Iterable[str] = (),
    strict: bool = False,
    **_ignored: Any,
) -> Prepared:
    """Cut the model for the backend, and compile it."""
    if not supports_device(device):
        raise OnnxifiError(f"The device must be 'CPU', not {device!r}. Name devices in `backend`.")
    return Prepared(Session(transform(model, backend, deny=deny, strict=strict)))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    """`prepare` the model, and run it once."""
    return prepare(model, device, **options).run(inputs)
