"""The rewrites that come with the project. Each is exact up to rounding."""

from onnxifi_py.rewrite.library import (
    contrib,
    definitions,
    einsum,
    formulas,
    layout,
    masks,
    norms,
    products,
    ranks,
    windows,
)
from onnxifi_py.rewrite.rule import Rewrite


def bundled() -> list[Rewrite]:
    """All of them, in the order in which they are tried."""
    modules = ranks, masks, layout, windows, products, einsum, norms, contrib, formulas, definitions
    return [rewrite for module in modules for rewrite in module.REWRITES]
