"""Make libraries that build their own onnxruntime sessions build ours."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import partialmethod
from typing import Any, Self

import onnxruntime

from onnxifi_py.dropin.session import InferenceSession
from onnxifi_py.dropin.wishes import wishes_of

_UNTOUCHED = ("onnxruntime.capi", "onnxifi_py", "onnxifi_backends")
_patches: list[patch] = []


class patch:
    """Put `InferenceSession` in the place of onnxruntime's, from now on or within a `with` block.

    That includes the modules that have imported it by name already. The arguments are as for
    `InferenceSession`, and hold for every session that is made through the patch.
    """

    def __init__(
        self,
        *,
        backend: Any = None,
        tolerance: float | None = None,
        score: Any = None,
        min_score: float | None = None,
    ) -> None:
        wishes = wishes_of(backend, tolerance, score, min_score)
        self._old: type = onnxruntime.InferenceSession
        self._new: type = InferenceSession
        if wishes.pickled:
            given = {"tolerance": tolerance, "score": score, "min_score": min_score}
            init = partialmethod(InferenceSession.__init__, backend=wishes.backends, **given)
            self._new = type("InferenceSession", (InferenceSession,), {"__init__": init})
        self._modules = set(sys.modules)
        self._places = [*_places(self._modules, self._old)]
        for names, name in self._places:
            names[name] = self._new
        self._is_undone = False
        _patches.append(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        """Put onnxruntime's class back. Sessions that were made meanwhile go on as they are.

        Under a later patch, it takes effect when that is undone too.
        """
        self._is_undone = True
        while _patches and _patches[-1]._is_undone:
            _patches.pop()._restore()

    def _restore(self) -> None:
        for names, name in (*self._places, *_places(set(sys.modules) - self._modules, self._new)):
            names[name] = self._old


def _places(modules: Iterable[str], cls: type) -> Iterator[tuple[dict[str, Any], str]]:
    """The globals of these modules that are the class. A lazy module is not woken."""
    for module in (sys.modules.get(name) for name in modules if not name.startswith(_UNTOUCHED)):
        if issubclass(type(module), type(sys)):
            names = object.__getattribute__(module, "__dict__")
            yield from ((names, name) for name, value in [*names.items()] if value is cls)
