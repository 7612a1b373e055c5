"""Find the parts of a model that need more bits than the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from onnxifi_py.progress import announce

FLOAT = 32  # the width of a node that is not quantised
_MOST_PARTS = 32  # each costs a run of the model
Widths = Mapping[str, int]  # by node, in running order


def widened(widths: Widths, to: int, error: Callable[[Widths], float], allowed: float) -> Widths:
    """The widths with as few parts raised `to` this as keep the error within what is allowed.

    Each part's harm is measured with all the others raised. The worst are then raised one by one,
    since errors can cancel, and bisection would be misled. If that is never enough, all are raised.
    """
    names = [name for name, width in widths.items() if width < to]
    if not names or error(widths) <= allowed:
        return widths
    parts = np.array_split(np.array(names, object), min(len(names), _MOST_PARTS))

    def raised(chosen: list[np.ndarray]) -> Widths:
        return {**widths, **{name: to for part in chosen for name in part}}

    harms = []
    for index in range(len(parts)):
        announce(f"Measuring part {index + 1}/{len(parts)}")
        harms.append(error(raised(parts[:index] + parts[index + 1 :])))
    parts = [parts[index] for index in np.argsort(harms, kind="stable")[::-1]]
    tries = (raised(parts[:count]) for count in range(1, len(parts)))
    return next((each for each in tries if error(each) <= allowed), raised(parts))
