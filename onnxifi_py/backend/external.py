"""A backend in two halves, of which the engine's can run in a Python that has nothing of ours."""

from __future__ import annotations

import inspect
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxifi_py.backend.contract import Backend, Compiled
from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.model.standalone import make_portable
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.worker.worker import Worker


class ExternalBackend(Backend):
    """This half says what the backend takes. The other, in the file `engine`, runs in a worker.

    That file defines `compile(model, options)`. It gets the bytes of an ONNX model and the
    backend's `options`, and returns a function from arrays to a list of arrays.
    """

    engine: str | os.PathLike[str]  # relative to the file that defines the class
    python: str | None = None  # these two are set from the spec
    timeout: float | None = None
    reentrant = True  # since the worker takes turns, and copies

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "worker"}

    @property
    def engine_path(self) -> Path:
        """Where the engine's half is."""
        if (path := Path(self.engine)).is_absolute():
            return path
        owner = next((c for c in type(self).__mro__ if "engine" in vars(c)), type(self))
        return Path(inspect.getfile(owner)).absolute().parent / path

    @cached_property
    def worker(self) -> Worker:
        """It starts on first use."""
        worker = Worker(str(self.engine_path), self.python, self.timeout)
        try:
            worker.call(None)
        except RuntimeError as error:
            hint = "" if self.python else " Name another with the option python=PATH."
            problem = f"{self.engine_path.name} cannot start in {self.python or 'this Python'}"
            raise OnnxifiError(f"{problem}: {gist(error).rstrip('.')}.{hint}") from None
        return worker

    def call(self, function: str, *arguments: Any) -> Any:
        """Call any function of the engine's half, with Python's own types, arrays and lists of those."""
        return self.worker.call(function, *arguments)

    def serialized(self, subgraph: Subgraph) -> bytes:
        """The subgraph as a file that an old onnx reads, if that has its ops."""
        model = subgraph.model
        make_portable(model, subgraph.element_types)
        return model.SerializeToString()

    def compile(self, subgraph: Subgraph) -> Compiled:
        return self.worker.keep("compile", lambda: (self.serialized(subgraph), self.options))
