"""A region's calls as steps: each on the host or the device, and marked with how often it must run."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from onnxifi_backends.torch.region import Call
from onnxifi_backends.torch.special import NEED_ELEMENTS, is_special, watched
from onnxifi_backends.torch.transfer import HOST, upload
from onnxifi_py import Program, Step, Subgraph


class Level(enum.IntEnum):
    """What a value depends on."""

    CONSTANT = 0
    SHAPED = 1  # the inputs' shapes, and the values of inputs that are shapes
    DATA = 2


class Plan:
    """A value has one key for each form that it is needed in: where it lies, and in which type.

    `outputs` are the region's, followed by flags that are true if an index was out of range, or
    if the run met special data.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        calls: Sequence[Call],
        device: torch.device,
        narrow: torch.dtype | None,
    ) -> None:
        self.device, self._narrow = device, narrow
        self.host = _on_the_host(subgraph, calls)
        self.shapes_depend_on_data = False
        self._steps: list[Step] = []
        self._keys = {name: f"{name}\0{self._side(name)}" for name in subgraph.inputs}
        self.inputs = list(self._keys.values())
        self.host_inputs = {self._keys[name] for name in self.host.intersection(subgraph.inputs)}
        self._levels = {
            k: Level.SHAPED if k in self.host_inputs else Level.DATA for k in self.inputs
        }
        for tensor in subgraph.skeleton.graph.initializer:
            weight = subgraph.weights.get(tensor.name)
            read = weight.numpy if weight else partial(onnx.numpy_helper.to_array, tensor)
            self._keys[tensor.name] = key = f"{tensor.name}\0host"
            self._add(partial(_loaded, read), [], [key])
        flags: dict[str, list[str]] = {}
        masks = watched(subgraph, calls)
        self.needs_elements = any(call.op in NEED_ELEMENTS for call in calls)
        for call in (None, *calls):
            if call:
                self._place(call, flags)
            for name in filter(masks.__contains__, call.outputs if call else subgraph.inputs):
                flag = f"{self._keys[name]}\0special"
                self._add(partial(is_special, is_mask=masks[name]), [self._keys[name]], [flag])
                flags.setdefault(self._side(name), []).append(flag)
        finished = (
            self._converted(self._widened(self._keys[n]), _contiguous) for n in subgraph.outputs
        )
        self.outputs = list(finished)
        for keys in flags.values():
            self.outputs.append("".join(keys) + "\0any")
            self._add(_any, keys, self.outputs[-1:])

    def _side(self, name: str) -> str:
        return "host" if name in self.host else "device"

    def _add(
        self,
        function: Callable[..., Any],
        inputs: list[str],
        outputs: list[str],
        most: Level = Level.DATA,
    ) -> None:
        def run(*values: Any) -> Sequence[Any]:
            results = function(*values)
            return results[: len(outputs)] if isinstance(results, tuple) else (results,)

        level = min(most, max((self._levels[key] for key in inputs), default=Level.CONSTANT))
        self._levels |= dict.fromkeys(outputs, level)
        self._steps.append(Step(run, inputs, outputs))

    def _converted(self, key: str, function: Callable[..., Any], *arguments: Any) -> str:
        result = f"{key}\0{function.__name__}{arguments}"
        if result not in self._levels:
            self._add(lambda value: function(value, *arguments), [key], [result])
        return result

    def _widened(self, key: str) -> str:
        return self._converted(key, _recast, self._narrow, torch.float32) if self._narrow else key

    def _operand(self, call: Call, position: int, side: str) -> str:
        name, op = call.inputs[position], call.op
        if not name:
            if "" not in self._levels:
                self._add(lambda: None, [], [""])
            return ""
        key = self._keys[name]
        if position in op.settings:
            self.shapes_depend_on_data |= self._levels[key] == Level.DATA
            return self._converted(key, _numbers)
        if op.reads_only_shape or side == "host":
            return key
        if key.endswith("\0host") and self.device != HOST:
            key = self._converted(key, _moved, self.device)
        if self._narrow and position in op.narrowed:
            return self._converted(key, _recast, torch.float32, self._narrow)
        return key if op.any_float else self._widened(key)

    def _place(self, call: Call, flags: dict[str, list[str]]) -> None:
        side, op = self._side(call.outputs[0]), call.op
        inputs = [self._operand(call, position, side) for position in range(len(call.inputs))]
        outputs = [f"{name}\0{side}" for name in call.outputs]
        self._keys |= zip(call.outputs, outputs, strict=True)
        if op.checks_indices:
            outputs.append(f"{outputs[0]}\0flag")
            flags.setdefault(side, []).append(outputs[-1])
        where = (
            {"device": HOST if side == "host" else self.device} if "device" in op.parameters else {}
        )
        most = Level.SHAPED if op.reads_only_shape else Level.DATA
        self._add(partial(op.function, **call.attributes, **where), inputs, outputs, most)

    def frontier(self, level: Level) -> list[str]:
        """The values up to this level that later steps read, or that are outputs."""
        read = [
            key
            for step in self._needed({}, self.outputs)
            if self._levels[step.outputs[0]] > level
            for key in step.inputs
        ]
        wanted = dict.fromkeys((*read, *self.outputs))
        return [key for key in wanted if self._levels[key] <= level and key not in self.inputs]

    def _needed(self, known: Mapping[str, Any], outputs: Sequence[str]) -> list[Step]:
        wanted, steps = {key for key in outputs if key not in known}, []
        for step in reversed(self._steps):
            if not wanted.isdisjoint(step.outputs):
                steps.append(step)
                wanted.update(key for key in step.inputs if key not in known)
        return steps[::-1]

    def program(
        self, known: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str]
    ) -> Callable[..., list[Any]]:
        """A function from the inputs to the outputs, which computes nothing that is known."""
        steps = self._needed(known, outputs)
        read = dict.fromkeys((*(key for step in steps for key in step.inputs), *outputs))
        bound = [key for key in read if key in known]
        return partial(Program(steps, [*bound, *inputs], outputs), *(known[key] for key in bound))


def _on_the_host(subgraph: Subgraph, calls: Sequence[Call]) -> set[str]:
    """The values that shapes are computed from, as far back as that takes no data from the device."""
    small = {t.name for t in subgraph.skeleton.graph.initializer}.difference(subgraph.weights)
    given = {
        n
        for n in subgraph.inputs
        if subgraph.element_type(n) in (ir.DataType.INT64, ir.DataType.INT32)
    }
    of_shapes, of_inputs = {"", *small}, {"", *small, *given}
    for call in calls:
        for able in (of_shapes, of_inputs):
            if call.op.reads_only_shape or (able.issuperset(call.inputs) and not call.op.narrowed):
                able.update(call.outputs)
    # A size that leaves the region is likely to be a shape in the next.
    host = {
        n
        for n in subgraph.outputs
        if n in of_shapes and subgraph.element_type(n) == ir.DataType.INT64
    }
    for call in reversed(calls):
        if call.op.reads_only_shape:
            host.update(call.outputs)
        elif not host.isdisjoint(call.outputs):
            host.update(call.inputs, call.outputs)
        else:
            settings = (n for position, n in enumerate(call.inputs) if position in call.op.settings)
            host.update(of_inputs.intersection(settings))
    return host


def _loaded(read: Callable[[], Any]) -> Tensor:
    return upload(read(), HOST)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")  # not pinned: that memory is kept


def _numbers(tensor: Tensor) -> Any:
    return tensor.tolist()


def _recast(tensor: Tensor, old: torch.dtype, new: torch.dtype) -> Tensor:
    return tensor.to(new) if tensor.dtype == old else tensor


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous()


def _any(*flags: Tensor) -> Tensor:
    return torch.stack(flags).any()
