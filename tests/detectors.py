"""Outputs that hold large boxes beside small scores, and inputs for them."""

import numpy as np

from helpers import normal

DETECTORS = {
    "side by side": "(float[50,5] y) { [score] s = Sin(p) y = Concat<axis=1>(b, s) }",
    "end to end": """(float[1,250] y) { [score] s = Sin(p) u = Flatten<axis=0>(b) v = Flatten<axis=0>(s)
        c = Concat<axis=1>(u, v) y = Identity(c) }""",
}
BOXES = {"b": 600 + 20 * normal(50, 4), "p": np.abs(normal(50, 1))}
