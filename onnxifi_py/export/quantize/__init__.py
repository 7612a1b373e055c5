"""Quantise a float model: to FP8, or to integers for one backend."""

from __future__ import annotations

from typing import Any, Unpack

from onnxifi_py import fp8
from onnxifi_py.backend.discovery import Spec, handles_of
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.export.quantize.floats import to_fp8
from onnxifi_py.export.quantize.integers import to_integers
from onnxifi_py.export.quantize.result import Quantized
from onnxifi_py.model.read import Source, read
from onnxifi_py.partition.options import Options
from onnxifi_py.partition.transform import job_of
from onnxifi_py.runtime.checks.tolerance import checked_tolerance
from onnxifi_py.runtime.feeds import Samples, samples_of

__all__ = ["Quantized", "integer_bits", "quantize"]


def integer_bits(dtype: Any) -> int | None:
    """8 or 16, if the type is an integer. The backend decides whether its codes are signed."""
    name = (
        dtype.strip().lower() if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    )
    return {"int8": 8, "uint8": 8, "int16": 16, "uint16": 16}.get(name)


def quantize(
    graph: Source,
    inputs: Samples | None = None,
    *,
    dtype: Any = "e4m3fn",
    activations: bool = True,
    backend: Spec | None = None,
    tolerance: float | None = None,
    **options: Unpack[Options],
) -> Quantized:
    """Quantise a float model, and measure its error.

    Args:
        graph: As for `transform`.
        inputs: Real samples, which set the scales of activations.
        dtype: An FP8 type, "int8" or "int16".
        activations: False leaves those in float, with FP8.
        backend: Integers are made for one: what it takes is quantised, and the rest stays in float.
        tolerance: The largest error. The parts that would break it get 16 bits, or stay in float.
        options: As for `transform`, with a backend.
    """
    if (bits := integer_bits(dtype)) is None:
        try:
            target = fp8.resolve(dtype)
        except OnnxifiError as error:
            raise OnnxifiError(f"{error} For a backend, there are also int8 and int16.") from None
        if backend is not None or tolerance is not None or options:
            raise OnnxifiError(
                "A backend, a tolerance and a cut's options need --type int8 or int16."
            )
        if activations and inputs is None:
            raise OnnxifiError(
                "Activations need real inputs to set their scales. Give --inputs, or use --weights-only."
            )
        model = read(graph, keep=lambda _: False).model
        return to_fp8(model, samples_of(model, inputs), target, activations)
    backends = [] if backend is None else handles_of(backend)
    if len(backends) != 1:
        raise OnnxifiError(f"int{bits} is made to fit one backend. Name it, as in -b qnn.")
    if not activations or inputs is None:
        raise OnnxifiError(
            f"int{bits} covers activations, whose scales need real inputs. Give --inputs."
        )
    tolerance = None if tolerance is None else checked_tolerance(tolerance)
    if options.get("stages"):
        raise OnnxifiError("quantize makes no stages. Quantise first, and then cut the result.")
    job = job_of(graph, backends, options)
    return to_integers(job, samples_of(job.model, inputs), bits, tolerance)
