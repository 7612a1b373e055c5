"""Einsum as Transpose, Reshape and MatMul."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.view import attribute
from onnxifi_py.rewrite.library.writing import (
    OPEN,
    Rewrites,
    along,
    operands,
    product,
    require,
    sizes,
    transposed,
)

REWRITES = Rewrites()
_UNNAMED = "0123456789"  # letters for the axes that an ellipsis stands for


@dataclass(frozen=True)
class _Term:
    value: Any
    axes: dict[str, int]  # the size of each, by its letter, in order


@REWRITES.add("einsum", "Einsum")
def _einsum(node: ir.Node, tape: Tape) -> Any:
    """The operands are multiplied from left to right."""
    terms, result = _parsed(node)
    total = terms.pop(0)
    while terms:
        other = terms.pop(0)
        needed = set(result).union(*(term.axes for term in terms))
        left = _summed(tape, total, needed.union(other.axes))
        total = _product(tape, left, _summed(tape, other, needed.union(left.axes)), needed)
    return _ordered(tape, _summed(tape, total, set(result)), [*result])


def _parsed(node: ir.Node) -> tuple[list[_Term], str]:
    given, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    terms, longest = [], ""
    require(given.count(",") + 1 == len(node.inputs))
    for letters, value in zip(given.split(","), operands(node), strict=True):
        shape = sizes(value)
        unnamed = _UNNAMED[len(_UNNAMED) - len(shape) + len(letters.replace("...", "")) :]
        letters, longest = letters.replace("...", unnamed), max(longest, unnamed, key=len)
        require(len(set(letters)) == len(letters) == len(shape))  # or it takes a diagonal
        terms.append(_Term(value, dict(zip(letters, shape, strict=True))))
    once = sorted(letter for letter, n in Counter(given).items() if n == 1 and letter.isalpha())
    return terms, result.replace("...", longest) if arrow else longest + "".join(once)


def _summed(tape: Tape, term: _Term, needed: set[str]) -> _Term:
    axes = [index for index, letter in enumerate(term.axes) if letter not in needed]
    value = along(tape, "ReduceSum", term.value, axes, keepdims=0) if axes else term.value
    return _Term(value, {letter: size for letter, size in term.axes.items() if letter in needed})


def _ordered(tape: Tape, term: _Term, letters: list[str]) -> Any:
    return transposed(tape, term.value, [[*term.axes].index(letter) for letter in letters])


def _product(tape: Tape, a: _Term, b: _Term, needed: set[str]) -> _Term:
    """The axes that both have and that are needed are the stack, and are never merged."""
    stack = [letter for letter in a.axes if letter in b.axes and letter in needed]
    depth = [letter for letter in a.axes if letter in b.axes and letter not in needed]
    rows, columns = ([n for n in x.axes if n not in y.axes] for x, y in ((a, b), (b, a)))
    require(all(a.axes[n] == b.axes[n] for n in depth))
    size = {n: max(a.axes.get(n, OPEN), b.axes.get(n, OPEN)) for n in (*a.axes, *b.axes)}
    size |= {n: OPEN for n in stack if size[n] == 1 and OPEN in (a.axes[n], b.axes[n])}
    leading, rows = (stack, rows) if stack else (rows[:-1], rows[-1:])

    def shaped(value: Any, kept: list[str], groups: list[list[str]]) -> Any:
        """A size of 0 keeps an axis. One more can be inferred, unless a kept one could be empty."""
        shape = [product([size[letter] for letter in group]) for group in groups]
        require(OPEN not in shape or [*shape, *(size[letter] for letter in kept)].count(OPEN) == 1)
        return tape("Reshape", value, np.array([0] * len(kept) + shape, np.int64))

    def matrices(term: _Term, kept: list[str], *groups: list[str]) -> Any:
        value = _ordered(tape, term, [*kept, *groups[0], *groups[1]])
        return value if len(groups[0]) == len(groups[1]) == 1 else shaped(value, kept, [*groups])

    y = tape("MatMul", matrices(a, leading, rows, depth), matrices(b, stack, depth, columns))
    if len(rows) != 1 or len(columns) != 1:
        kept, rest = ([*leading, *rows], columns) if len(rows) == 1 else (leading, rows + columns)
        y = shaped(y, kept, [[letter] for letter in rest])
    return _Term(y, {letter: size[letter] for letter in (*leading, *rows, *columns)})
