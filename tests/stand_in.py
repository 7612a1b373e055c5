"""A device that takes a set time for each node, one run at a time, and says where it ran."""

import os
import time

import numpy as np

from helpers import stock
from onnxifi_py import Backend


class Waiting(Backend):
    name = "waiting"
    shapes = "open"
    saved_options = ("device",)

    def __init__(
        self, device="0", seconds=0, wrong="", ops="Neg Abs Sin Cos Add MatMul Gather Concat"
    ):
        self.device, self.seconds, self.wrong, self.ops = device, float(seconds), wrong, ops.split()
        self.held, self.calls = 0, 0

    def supported_ops(self):
        return self.ops

    def describe(self):
        return {"pid": str(os.getpid())}

    def compile(self, subgraph):
        session, wait = stock(subgraph.model), self.seconds * len(subgraph.members)
        self.held += sum(weight.nbytes for weight in subgraph.weights.values())
        factor = np.float32(2 if self.wrong in subgraph.ops else 1)

        def run(*inputs):
            self.calls += 1
            if wait:
                time.sleep(wait)
            feed = dict(zip(subgraph.inputs, inputs, strict=True))
            return [y * factor if factor != 1 else y for y in session.run(None, feed)]

        return run
