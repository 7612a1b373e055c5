"""A program of fixed shapes as a CUDA graph, which starts all its kernels with one call."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_SPARE = 0.25  # of the device's memory, below which no more graphs are made
_capturing = threading.Lock()  # a process can capture only one at a time
_POOL = 32  # streams that PyTorch hands out in turn, for each device
_owners: weakref.WeakValueDictionary[int, Replay] = weakref.WeakValueDictionary()  # by stream


def own_stream(owner: Replay) -> torch.cuda.Stream:
    """A stream that no other graph was captured on.

    Destroying a graph frees its stream's cuBLAS workspace, which another there would still use.
    """
    for _ in range(_POOL):
        stream = torch.cuda.Stream()
        if _owners.setdefault(stream.cuda_stream, owner) is owner:
            return stream
    raise RuntimeError("every stream has a CUDA graph")


def has_room(device: torch.device) -> bool:
    """Whether the device has the memory for another CUDA graph."""
    free, total = torch.cuda.mem_get_info(device)
    return bool(free > _SPARE * total)


class Replay:
    """A function captured as a CUDA graph, for inputs of one shape."""

    def __init__(
        self,
        program: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        self._program = program  # the graph holds only the addresses of its constants
        self._device = device
        with torch.inference_mode(False):  # or they could be written only inside that mode
            self._inputs = [each.clone(memory_format=torch.contiguous_format) for each in inputs]
        self._graph, self._done = torch.cuda.CUDAGraph(), torch.cuda.Event()
        self._turn = threading.Lock()
        with _capturing, torch.cuda.device(device):
            side = own_stream(self)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                program(*self._inputs)  # libraries allocate their workspaces for each stream
                with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                    self._outputs = program(*self._inputs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        with self._turn, torch.cuda.device(self._device):
            self._done.wait()  # the last caller may have used another stream
            for ours, given in zip(self._inputs, inputs, strict=True):
                if ours.is_cuda:  # the others are shapes, and were the same at capture
                    ours.copy_(given)
            self._graph.replay()
            outputs = [tensor.clone() for tensor in self._outputs]
            self._done.record()
        return outputs
