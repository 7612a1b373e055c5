"""Numbers with units, as people type them."""

import math
import re

from onnxifi_py.errors import OnnxifiError

_AMOUNT = r"(\d+\.?\d*(?:e\d\d?)?|\.\d+) *(?:([kmgtp])(i)?)?(?:b|bit|bps|flops?)?(?:/s)?"


def amount(given: object, option: str) -> float:
    """A number that is not negative.

    >>> amount("8MB", ""), amount("2 MiB", ""), amount("1e6", ""), amount(3, "")
    (8000000.0, 2097152.0, 1000000.0, 3.0)
    """
    if isinstance(given, int | float) and 0 <= given < math.inf:
        return float(given)
    if not (match := re.fullmatch(_AMOUNT, str(given).strip().lower())):
        raise OnnxifiError(f"Write {option} as a number, such as 500k or 8M, not {given!r}.")
    return float(match[1]) * (1024.0 if match[3] else 1000.0) ** " kmgtp".index(match[2] or " ")
