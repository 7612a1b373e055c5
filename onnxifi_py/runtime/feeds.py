"""Check, read and generate a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxifi_py.backend.tensor import DeviceTensor
from onnxifi_py.errors import InputError, OnnxifiError, suggest
from onnxifi_py.model.arrays import PLACE, UNNAMED, typed_as
from onnxifi_py.model.index import Model
from onnxifi_py.model.sizes import fits, layout_hint, shape_text
from onnxifi_py.model.types import UNKNOWN, dims, input_shapes, nominal, numpy_type, type_text

_MOST_GENERATED = 1 << 30  # elements
Feed = Mapping[str, Any]
Samples = Feed | Sequence[Feed]


class Feeds:
    """Turns a user's dict of inputs into the list that the program takes."""

    def __init__(
        self, model: Model, adopters: Mapping[str, Callable[[Any], DeviceTensor]] | None = None
    ) -> None:
        self._model = model
        self._adopters = adopters or {}
        self._types = {name: model.types[name] for name in model.graph.inputs}
        self._tensors = {name: (numpy_type(t), dims(t)) for name, t in self._types.items()}
        self._accepted: list[tuple[str, object, object]] = []  # the last types and shapes to pass
        self._defaults: dict[str, np.ndarray] = {}

    def __call__(self, feed: Mapping[str, Any]) -> list[Any]:
        values = []
        if type(feed) is dict and len(feed) == len(self._accepted):  # the usual call, made quick
            for name, dtype, shape in self._accepted:
                value = feed.get(name)
                if (
                    type(value) is not np.ndarray
                    or value.dtype is not dtype
                    or value.shape != shape
                ):
                    break
                values.append(value)
            else:
                if len(values) == len(self._types):
                    return values
        return self._complete(feed)

    def _complete(self, feed: Mapping[str, Any]) -> list[Any]:
        if not isinstance(feed, Mapping):
            raise InputError(
                f"Inputs must be a dict of names to arrays, not {type(feed).__name__}."
            )
        for name in feed:
            if name not in self._types:
                raise InputError(
                    f"The model has no input {name!r}.{suggest(str(name), self._types)} "
                    f"Its inputs: {', '.join(self._model.required_inputs)}."
                )
        values = [
            self._default(name) if feed.get(name) is None else self._checked(name, feed[name])
            for name in self._types
        ]
        self._accepted = [
            (name, value.dtype, value.shape)
            for name, value in zip(self._types, values, strict=True)
            if type(value) is np.ndarray
        ]
        return values

    def _default(self, name: str) -> Any:
        model, type_ = self._model, self._types[name]
        if name in model.initializers and name not in self._defaults:
            self._defaults[name] = model.stored(name)
        if name in self._defaults or type_.HasField("optional_type"):
            return self._defaults.get(name)
        wanted = f"{type_text(type_)}, {shape_text(dims(type_))}"
        raise InputError(f"Input {name!r} is missing. The model takes {wanted}.")

    def _checked(self, name: str, value: Any) -> Any:
        dtype, shape = self._tensors[name]
        if dtype is None:
            return value
        if type(value) is np.ndarray and value.dtype is dtype and fits(value.shape, shape):
            return value
        try:
            array = self._converted(name, value, dtype)
        except (ValueError, TypeError, OverflowError, RuntimeError, BufferError) as error:
            raise InputError(f"Input {name!r} is not an array of {dtype}: {error}.") from None
        if array.dtype != dtype:
            are_pixels = array.dtype == np.uint8 and dtype.kind == "f"
            raise InputError(
                f"Input {name!r} is {array.dtype}, but the model takes {dtype}. Convert it with "
                f".astype('{dtype}'){', and scale it as the model expects' if are_pixels else ''}."
            )
        if not fits(array.shape, shape):
            raise InputError(
                f"Input {name!r} has shape {shape_text(array.shape)}"
                f"{layout_hint(array.shape, shape)}, but the model takes {shape_text(shape)}."
            )
        return array

    def _converted(self, name: str, value: Any, dtype: np.dtype[Any]) -> np.ndarray | DeviceTensor:
        if hasattr(value, "is_tensor"):  # an OrtValue
            value = value.numpy()
        if (
            name in self._adopters
            and hasattr(value, "__dlpack__")
            and not isinstance(value, np.ndarray)
        ):
            return self._adopters[name](value)
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | DeviceTensor):
            return np.from_dlpack(value, device="cpu")
        plain = isinstance(
            value, list | tuple | int | float | str
        )  # onnxruntime converts only those
        array = np.asarray(value, dtype if plain else None)
        if dtype.kind == "O" and array.dtype.kind in "US":
            array = array.astype(str).astype(object)
        return typed_as(array, type_text(self._types[name]))


def samples_of(model: Model, inputs: Samples | None) -> list[Feed]:
    """Checked sets of inputs: those given, or else one that is generated.

    Arrays that all have one more axis than the model takes hold a sample for each entry of it. So
    does a batch, if the model takes a batch of 1.
    """
    given = (
        [generate(model, {})]
        if inputs is None
        else [inputs]
        if isinstance(inputs, Mapping)
        else inputs
    )
    if not isinstance(given, Sequence) or not given:
        raise OnnxifiError(
            "Sample inputs must be a dict of names to arrays, or a list of such dicts."
        )
    check = Feeds(model)
    samples: list[Feed] = []
    for feed in (_as_meant(model, each) if isinstance(each, Mapping) else each for each in given):
        for one in (isinstance(feed, Mapping) and _rows(model, feed)) or [feed]:
            checked = zip(model.graph.inputs, check(one), strict=True)
            samples.append({name: value for name, value in checked if name in one})
    return samples


def _rows(model: Model, feed: Feed) -> list[Feed]:
    """The samples along its arrays' first axis, if they hold any."""
    columns = []
    for name, value in feed.items():
        shape = dims(model.types.get(name, UNKNOWN))
        if shape is None or not isinstance(value, np.ndarray):
            return []
        is_batch = value.ndim == len(shape) > 1 and shape[0] == 1 and len(value) > 1
        if is_batch and value[0].size == 1 and shape != (1,) * len(shape):
            return []  # more likely one sample that is transposed
        columns.append(value[:, None] if is_batch else value)
        if columns[-1].ndim != len(shape) + 1 or len(value) != len(columns[0]):
            return []
    count = len(columns[0]) if columns else 0
    return [{n: v[i, ...] for n, v in zip(feed, columns, strict=True)} for i in range(count)]


def _as_meant(model: Model, feed: Feed) -> Feed:
    """With names for arrays that had only a place, and in the model's types where that loses nothing."""
    required, names = model.required_inputs, {}
    if [*feed] == [UNNAMED] and UNNAMED not in model.graph.inputs:
        if len(required) != 1:
            raise InputError(
                f"The sample is one array without a name, but the model takes {', '.join(required)}. "
                "Save them with numpy.savez(path, name=array)."
            )
        names[UNNAMED] = required[0]
    names |= {f"{PLACE}{place}": name for place, name in enumerate(required)}
    named = {names.get(key, key): value for key, value in feed.items()}
    return {n: _converted(v, numpy_type(model.types.get(n, UNKNOWN))) for n, v in named.items()}


def _converted(value: Any, dtype: np.dtype[Any] | None) -> Any:
    """float64 is numpy's default, and the width of an integer is the platform's. Pixels are no floats."""
    if not isinstance(value, np.ndarray) or dtype is None or value.dtype == dtype:
        return value
    kinds = value.dtype.kind + dtype.kind
    with np.errstate(over="ignore"):
        if kinds == "ff" and (np.isinf(new := value.astype(dtype)) == np.isinf(value)).all():
            return new
    if set(kinds) <= {*"iu"} and ((new := value.astype(dtype)) == value).all():
        return new
    return value


def generate(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Seeded inputs: normal floats, and integers of 1, which suit ids, masks and lengths alike.

    A size given for a named dimension holds for every input that has that dimension.
    """
    declared = {name: model.types[name] for name in model.required_inputs}
    random, feed = np.random.default_rng(0), {}
    for name, shape in input_shapes(declared, shapes).items():
        dtype = numpy_type(model.types[name]) if name in declared else np.dtype(np.float32)
        if dtype is None or shape is None:
            raise OnnxifiError(f"Input {name!r} cannot be generated. Give it with --inputs.")
        size = nominal(shape)
        if math.prod(size) > _MOST_GENERATED:
            raise OnnxifiError(
                f"Input {name!r} of shape {shape_text(size)} is too large to generate."
            )
        if "float" in dtype.name:
            feed[name] = np.asarray(random.standard_normal(size, np.float32)).astype(dtype)
        else:
            feed[name] = np.full(size, "a" if dtype.kind == "O" else 1, dtype)
    return feed
