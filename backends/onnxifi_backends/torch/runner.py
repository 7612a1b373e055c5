"""Run a plan: fold what is constant once, and what depends on shapes once for a fixed form."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxifi_backends.torch.plan import Level, Plan
from onnxifi_backends.torch.precision import as_asked
from onnxifi_backends.torch.replay import Replay, has_room
from onnxifi_backends.torch.transfer import HOST, download, upload, wrapped
from onnxifi_py import DeclinedError, Subgraph

Run = Callable[..., Sequence[Any]]


class Runner:
    """`shared` holds the constants that other regions and forms have already put on the device."""

    def __init__(
        self,
        subgraph: Subgraph,
        plan: Plan,
        shared: MutableMapping[str, Tensor],
        *,
        tf32: bool,
        compiles: bool,
    ) -> None:
        self._plan, self._compiles = plan, compiles
        self._shared = shared  # which lasts as long as a region holds it
        self._settings = partial(as_asked, plan.device.type, tf32)
        self._homes = [HOST if name in plan.host else plan.device for name in subgraph.inputs]
        self._stays = [
            name in subgraph.resident and name not in plan.host for name in subgraph.outputs
        ]
        wanted, known = plan.frontier(Level.CONSTANT), dict(shared)
        missing = [name for name in wanted if name not in known]
        with self._settings():
            known |= zip(missing, plan.program(known, [], missing)(), strict=True)
        self._constants = {name: known[name] for name in wanted}
        shared.update({n: v for n, v in self._constants.items() if isinstance(v, Tensor)})
        self._general = plan.program(self._constants, plan.inputs, plan.outputs)
        self._held = _storages(self._constants.values())
        self._can_fix = not (subgraph.has_open_shapes or plan.shapes_depend_on_data)
        self._fixed: dict[object, Run] = {}
        self._captures = plan.device.type == "cuda"
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> list[Any]:
        tensors = [*map(upload, inputs, self._homes)]
        has_empty = not all(map(Tensor.numel, tensors))
        if has_empty and self._plan.needs_elements:
            raise DeclinedError("an input is empty")
        try:
            with self._settings():
                results = self._choose(tensors)(*tensors)
        except (RuntimeError, IndexError) as error:
            if has_empty:
                raise DeclinedError("an input is empty") from error
            raise
        if any(map(bool, results[len(self._stays) :])):
            raise DeclinedError("an index is out of range, or a value is not finite or is huge")
        taken, outputs = _storages(tensors), []
        for tensor, stays in zip(results, self._stays, strict=False):
            memory = tensor.untyped_storage().data_ptr()
            if (
                memory in taken or memory in self._held
            ):  # a view of what is not the caller's to keep
                tensor = tensor.clone()
            taken.add(memory)
            outputs.append(wrapped(tensor) if stays else download(tensor))
        return outputs

    def _choose(self, tensors: Sequence[Tensor]) -> Run:
        """The fixed form serves the first shapes that it sees, and the host's first values."""
        if not self._can_fix:
            return self._general
        key = tuple(
            (tensor.shape, download(tensor).tobytes() if name in self._plan.host_inputs else None)
            for name, tensor in zip(self._plan.inputs, tensors, strict=True)
        )
        with self._lock:
            if not self._fixed:
                self._fixed[key] = self._fix(tensors)
            elif self._captures and key in self._fixed:
                self._captures = False
                with contextlib.suppress(RuntimeError):  # it then goes on without a graph
                    if has_room(self._plan.device):
                        self._fixed[key] = Replay(self._fixed[key], tensors, self._plan.device)
        return self._fixed.get(key, self._general)

    def _fix(self, tensors: Sequence[Tensor]) -> Run:
        plan = self._plan
        shaped = [name for name in plan.frontier(Level.SHAPED) if name not in self._constants]
        own = (tensor.clone() for tensor in tensors)  # since a result may be a view of them
        known = dict(
            zip(shaped, plan.program(self._constants, plan.inputs, shaped)(*own), strict=True)
        )
        self._held |= _storages(known.values())
        program = plan.program(self._constants | known, plan.inputs, plan.outputs)
        return _compiled(program) if self._compiles else program


def _compiled(program: Run) -> Run:
    """Traced first, since torch.compile keeps only a few forms of any one Python function."""
    from torch.fx.experimental.proxy_tensor import make_fx

    made: list[Run] = []

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        tensors = tuple(tensor.contiguous() for tensor in tensors)  # a trace holds for one layout
        if not made:
            traced = make_fx(lambda *inputs: program(*inputs))(*tensors)
            made.append(torch.compile(traced, dynamic=False))
        return made[0](*tensors)

    return run


def _storages(values: Any) -> set[int]:
    return {value.untyped_storage().data_ptr() for value in values if isinstance(value, Tensor)}
