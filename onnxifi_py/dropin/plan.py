"""Load and run the plan that won a trial.

Where its backends have loaders, that needs only the engines: the plan is a Program of stored steps.
Any other plan is a partitioned model, which a Session runs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import numpy as np

from onnxifi_py.dropin.traffic import Feed, are_arrays
from onnxifi_py.forking import delays_fork
from onnxifi_py.model.sizes import fits
from onnxifi_py.runtime.program import Program, Step
from onnxifi_py.runtime.store import Mapped

LOADERS = "onnxifi_py.loaders"  # a group of entry points, named as their backends are


class Plan:
    """A call gives None for a request that it cannot answer, whoever is at fault."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.runs = self.fallback_runs = 0
        self.failure = ""  # the latest

    def run(self, names: Sequence[str] | None, feed: Feed) -> list[Any]:
        """As onnxruntime's. It may raise anything."""
        raise NotImplementedError

    def __call__(self, names: Sequence[str] | None, feed: Feed) -> list[Any] | None:
        if not (names is None or type(names) is list or type(names) is tuple):
            return None
        try:
            outputs = self.run(names, feed)
        except Exception as error:
            self.failure = str(error)
            return None
        self.runs += 1
        return outputs

    def settle(self) -> None:
        """Wait for what it does beside the runs."""

    def regions(self) -> list[dict[str, Any]]:
        """As in `Session.stats`."""
        raise NotImplementedError


def load_plan(record: Mapping[str, Any], folder: Path, options: Any, backends: Any) -> Plan:
    """The plan that `freeze` made this record of. `options` are the user's SessionOptions."""
    if "steps" in record:
        return _Stored(record, folder, options.intra_op_num_threads)
    return _Partitioned(record, folder, options, backends)


class _Stored(Plan):
    def __init__(self, record: Mapping[str, Any], folder: Path, threads: int) -> None:
        super().__init__(record["label"])
        self._regions = [step["region"] for step in record["steps"] if step["region"]]
        self._inputs = [(name, np.dtype(dtype), dims) for name, dtype, dims in record["inputs"]]
        self._positions = {name: index for index, name in enumerate(record["outputs"])}
        self._accepted: list[object] = [None] * len(self._inputs)  # the last shapes to fit
        steps = [
            Step(_Forms(step, folder, threads).call, step["inputs"], step["outputs"])
            for step in record["steps"]
        ]
        self._program = Program(steps, [name for name, *_ in self._inputs], record["outputs"])

    @delays_fork
    def run(self, names: Sequence[str] | None, feed: Feed) -> list[Any]:
        values, accepted = [], self._accepted
        for index, (name, dtype, dims) in enumerate(self._inputs):
            values.append(value := feed[name])
            if type(value) is not np.ndarray or value.dtype != dtype:
                raise TypeError(f"input {name!r} is no array of {dtype}")
            if value.shape != accepted[index]:
                if not fits(value.shape, dims):
                    raise ValueError(f"input {name!r} has another shape")
                accepted[index] = value.shape
        if len(feed) != len(values) or type(feed) is not dict:
            raise ValueError("the names are wrong")
        outputs = self._program(*values)
        return [outputs[self._positions[name]] for name in names] if names else outputs

    def regions(self) -> list[dict[str, Any]]:
        counts = {"runs": self.runs, "fallback_runs": self.fallback_runs}
        return [region | counts for region in self._regions]


class _Forms:
    """One step, for open shapes and perhaps for fixed ones. Each is loaded when a run first needs it."""

    def __init__(self, step: Mapping[str, Any], folder: Path, threads: int) -> None:
        (point,) = entry_points(group=LOADERS, name=step["backend"])
        self._loader, self._threads, self._lock = point.load(), threads, threading.Lock()
        self._files = {
            shapes and tuple(map(tuple, shapes)): Mapped(folder / name)
            for shapes, name in step["forms"]
        }
        self._loaded: dict[object, Callable[..., Sequence[Any]]] = {}
        self._has_fixed = len(self._files) > 1

    def call(self, *inputs: Any) -> Sequence[Any]:
        shapes = tuple([value.shape for value in inputs]) if self._has_fixed else None
        form = self._loaded.get(shapes) or self._form(shapes if shapes in self._files else None)
        return form(*inputs)

    def _form(self, shapes: Any) -> Callable[..., Sequence[Any]]:
        if shapes in self._loaded:
            return self._loaded[shapes]

        def first_run(*inputs: Any) -> Sequence[Any]:
            with self._lock:
                if shapes not in self._loaded:
                    self._loaded[shapes] = self._loader(file.data(), self._threads)
                    self._loaded[shapes](*inputs)  # in which an engine makes its own copies
                    file.release_pages()
            return self._loaded[shapes](*inputs)

        file = self._files[shapes]
        return first_run


class _Partitioned(Plan):
    def __init__(
        self, record: Mapping[str, Any], folder: Path, options: Any, backends: Any
    ) -> None:
        from onnxifi_py.regions.engines import Engines
        from onnxifi_py.runtime.session import Session

        super().__init__(record["label"])
        threads = options.intra_op_num_threads
        own = Engines().session_options(threads) if threads else None
        model = bytes(Mapped(folder / record["model"]).data())
        self._session = Session(model, own, backends=backends or (), strict=True)
        self.settle = self._session.settle  # type: ignore[method-assign]

    def run(self, names: Sequence[str] | None, feed: Feed) -> list[Any]:
        if not are_arrays(feed):  # of which a Session takes more than onnxruntime does
            raise TypeError("an input is no array")
        return self._session.run(names, feed)

    def regions(self) -> list[dict[str, Any]]:
        return list(self._session.stats()["regions"])
