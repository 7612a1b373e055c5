"""What a backend must do, and what it may."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal

import onnx_ir as ir

from onnxifi_py.backend.tensor import DeviceTensor
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.rewrite.rule import Rewrite

Compiled = Callable[..., Sequence[Any]]


class Backend(ABC):
    """An engine that can run some ONNX nodes.

    A spec such as ``tiny:device=1`` passes its options to ``__init__``, as strings.
    """

    name: str = ""
    opset: tuple[int, int] | None = None
    """The lowest and highest opset that it reads. Regions are converted where that is exact."""
    shapes: Literal["open", "either", "fixed"] = "either"
    """What `compile` is given where the model leaves sizes open. "either": an open form first, and
    later also fixed ones for the shapes that keep coming. "fixed": one form for each shape."""
    saved_options: ClassVar[tuple[str, ...]] = ()
    """The attributes that a partitioned file records, and later passes to ``__init__``.

    Files come from strangers: list only plain choices, never a path, a library or an address.
    """
    reentrant: ClassVar[bool] = False
    """A promise that compiled functions can be called from several threads at once, take any
    array, leave it unchanged, and return new arrays. Without it, calls take turns and arrays are
    copied both ways."""
    widens_float16: bool = False
    """Whether it computes float16 nodes in float32, and cancels a Cast beside them. Float16 values
    then enter and leave its regions as float32, through such Casts."""
    memory: str | None = None
    """The name of its own memory, such as "torch cuda:0", if values can stay there. Its compiled
    functions then take DeviceTensors too, and may return them for `subgraph.resident`."""
    takes_idle_regions: bool = True
    """Whether it wants a region that only moves data. On an NPU that is a round trip for nothing."""
    context_sources: Collection[str] = ()
    """The `source` of the EPContext nodes that it runs, if the caller names it for such a file."""
    port_layout: Literal["NCHW", "NHWC"] = "NCHW"
    """How the files that `split` and `compile` write for it take and give tensors of rank 4."""
    isolate: bool = False
    """Whether it runs in a worker process unless its spec says otherwise."""
    precision: str = "f32"
    """What it computes float32 models in, such as "f16", "bf16" or "tf32". Checks allow for that."""

    saturates: bool = False
    """Whether its floats have float16's range, and no NaN or infinity. The fuzzer then does not
    judge a run with ordinary inputs in which a value inside the region is beyond that, and
    lets quantised activations be off by a code."""

    @abstractmethod
    def supported_ops(self) -> Collection[str]:
        """Op names, such as "Relu" or "com.microsoft::Gelu"."""

    def patterns(self) -> Collection[str]:
        """Groups that it takes as a whole, though it lacks some of their ops: "Relu(Conv(...))"."""
        return ()

    def why_unsupported(self, node: ir.Node) -> str | None:
        """The reason not to take a node of a supported op, in words, or None to take it."""
        return None

    def why_not_at_cut(self, value: ir.Value) -> str | None:
        """The reason that a value cannot enter or leave a region, or None if it can.

        The value has a name, a type and a shape. By default, numeric tensors of known rank can.
        """
        if not isinstance(value.type, ir.TensorType):
            return "a value that is not a tensor" if value.type else "a value of unknown type"
        if value.dtype == ir.DataType.STRING:
            return "a string tensor"
        return "a value of unknown rank" if value.shape is None else None

    def why_not_region(self, subgraph: Subgraph) -> str | Mapping[str, str] | None:
        """The reason to refuse a whole region, whose nodes at fault are then found by bisection.

        A backend that knows them returns a reason for each, by the node's name.
        """
        return None

    def rewrites(self) -> Sequence[Rewrite]:
        """Its own ways to compute nodes that it lacks. They are tried before the bundled ones."""
        return ()

    @abstractmethod
    def compile(self, subgraph: Subgraph) -> Compiled:
        """A function from arrays to a list of arrays, both in the order of `subgraph.model`.

        If the result has a `close` method, that is called once, when the region is done with.
        """

    def precompile(self, subgraph: Subgraph) -> Mapping[str, bytes]:
        """The files that run the region on the device, by their suffix, such as ".rknn".

        `partition compile` needs ".ctx.onnx": a model with the same ports, made of EPContext nodes.
        """
        raise NotImplementedError

    def adopt(self, tensor: Any) -> DeviceTensor:
        """A caller's DLPack tensor, in its `memory`."""
        raise NotImplementedError("the backend takes only numpy arrays")

    def fingerprint(self) -> str | None:
        """All that a compiled region depends on beside the model and `options`: versions, hardware.

        Giving one, with `dump` and `restore`, lets compiled regions be cached on disk.
        """
        return None

    def dump(self, compiled: Compiled) -> bytes:
        """The bytes of what `compile` returned. Raises DeclinedError if it cannot be stored."""
        raise NotImplementedError

    def restore(self, data: memoryview) -> Compiled:
        """The function that `dump` was given. The data is checked to be what `dump` returned."""
        raise NotImplementedError

    def describe(self) -> Mapping[str, str]:
        """What `partition backends SPEC` shows, such as the device and the engine's version."""
        return {}

    @classmethod
    def candidates(cls) -> Sequence[Backend]:
        """The instances that `tune` tries when it is not told which."""
        return ()

    def may_speed_up(self, subgraph: Subgraph) -> bool:
        """Whether one of the `candidates` is worth the time of a trial on this whole model."""
        return True

    @property
    def options(self) -> dict[str, str]:
        """What a partitioned file records of it."""
        return {key: str(getattr(self, key)) for key in self.saved_options}
