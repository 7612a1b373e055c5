"""What a rewrite is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.model.edit import Tape
from onnxifi_py.model.protos import Names

Results = str | ir.Value | Sequence[str | ir.Value] | None


@dataclass(frozen=True)
class Rewrite:
    """Another way to compute one node, used where a backend lacks the node.

    `write(node, tape)` adds nodes by calling `tape(op, *inputs, **attributes)`, and returns the name
    of each result, or None if it does not apply. The new nodes must compute the same.
    It is also tried where the node is the only reader of a refused one with an op that it `removes`.
    """

    name: str
    ops: Collection[str]
    write: Callable[[ir.Node, Tape], Results]
    removes: Collection[str] = ()

    def draft(self, node: ir.Node, names: Names, opset: int) -> Tape | None:
        """The nodes that would take the node's place. The last that is not set aside has its name."""
        tape = Tape(names, str(node.name), opset)
        try:
            written = self.write(node, tape)
        except Exception as error:
            problem = f"Rewrite {self.name!r} failed on node {node.name!r}: {gist(error)}"
            raise OnnxifiError(
                f"{problem}. Switch it off with --no-rewrite {self.name}."
            ) from error
        if written is None:
            return None
        stored = (item.t for new in tape.nodes if not new.input for item in new.attribute)
        if opset < 9 and not all(ir.DataType(t.data_type).is_floating_point() for t in stored):
            return None  # there a Constant holds only floats
        several = [written] if isinstance(written, str | ir.Value) else written
        results = [each if isinstance(each, str) else str(each.name) for each in several]
        if any(value.name for value in node.outputs[len(results) :]):
            return None
        given = {name for new in tape.nodes for name in new.output}
        renamed: dict[str, str] = {}
        for result, value in zip(results, node.outputs, strict=False):
            if value.name and result in given and result not in renamed:
                renamed[result] = value.name
            elif value.name:
                tape("Identity", result, gives=value.name)
        for new in tape.nodes:
            for ports in (new.input, new.output):
                ports[:] = [renamed.get(name, name) for name in ports]
        main = (n for n in reversed(tape.nodes) if n.input and n.name not in tape.set_aside)
        next(main, tape.nodes[-1]).name = str(node.name)
        return tape
