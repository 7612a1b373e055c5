"""A backend that ends or stops its process, at a chosen step and on a chosen node."""

import ctypes
import os
import sys

from numpy_backend import Scripted

ENDS = {
    "abort": os.abort,
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: sys.exit(3),
    "hang": lambda: ctypes.PyDLL(None).sleep(600),  # which keeps the GIL
}


class Deadly(Scripted):
    saved_options = ()

    def __init__(self, end="abort", step="", node="n1"):
        super().__init__("deadly")
        self.end, self.step, self.node = end, step, node
        self._at("start", [node])

    def _at(self, step, names):
        if step == self.step and self.node in names:
            print(f"out of tiles at {self.node}")
            ENDS[self.end]()

    def describe(self):
        return {"process": str(os.getpid())}

    def why_unsupported(self, node):
        self._at("node", [node.name])

    def why_not_region(self, subgraph):
        self._at("region", [node.name for node in subgraph.members])

    def compile(self, subgraph):
        names, run = [node.name for node in subgraph.members], super().compile(subgraph)
        self._at("compile", names)
        self._at("form" if subgraph.port_types else None, names)
        return lambda *inputs: self._at("run", names) or run(*inputs)
