"""Values that stay in a backend's own memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class DeviceTensor:
    """A backend's own tensor, which speaks DLPack. `numpy.asarray` copies it to the host."""

    value: Any
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    download: Callable[[Any], np.ndarray]
    export: Callable[..., Any] | None = None  # in place of the value's own `__dlpack__`

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.download(self.value), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return (
            self.export(self.value, **options) if self.export else self.value.__dlpack__(**options)
        )

    def __dlpack_device__(self) -> Any:
        return self.value.__dlpack_device__()

    def __repr__(self) -> str:
        return f"<DeviceTensor of {self.dtype}, {self.shape}>"


def on_host(value: Any) -> Any:
    """The value as an array, if it is a DeviceTensor."""
    return value.download(value.value) if type(value) is DeviceTensor else value
