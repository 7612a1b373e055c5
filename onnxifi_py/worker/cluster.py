"""Join the user's Ray cluster, and find out whether it has what an actor asks for."""

from __future__ import annotations

import json
import logging
import math
import os
import socket
from collections.abc import Mapping
from typing import Any

from onnxifi_py.amounts import amount
from onnxifi_py.errors import OnnxifiError, gist

_AMOUNTS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
OPTIONS = (*_AMOUNTS, "resources", "accelerator_type")
_CONNECTING = 3  # seconds
_NONE = (
    "remote=ray needs a running Ray cluster. Start one with 'ray start --head', or set RAY_ADDRESS"
)


def is_option(key: str) -> bool:
    """Whether it is one of Ray's. A custom resource may be written `resources.npu=1`."""
    return key.partition(".")[0] in OPTIONS


def actor_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """As Ray takes them. An actor that asks for a device holds no CPU unless it says so."""
    options = {key: amount(given[key], key) for key in given.keys() & _AMOUNTS}
    try:
        custom = given.get("resources", {})
        custom = dict(json.loads(custom) if isinstance(custom, str) else custom)
    except (ValueError, TypeError):
        raise OnnxifiError(
            'Write Ray\'s resources as resources.npu=1 or resources={"npu": 1}.'
        ) from None
    custom |= {k.partition(".")[2]: v for k, v in given.items() if k.startswith("resources.")}
    more: dict[str, Any] = {
        "resources": {name: amount(size, name) for name, size in custom.items()}
    }
    if custom or "accelerator_type" in given or options:
        options.setdefault("num_cpus", 0)
    return options | more | {key: given[key] for key in given.keys() & {"accelerator_type"}}


def joined() -> Any:
    """The module `ray`, connected. It never starts a cluster."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
        from ray._private.services import get_ray_address_from_environment
    except ImportError:
        raise OnnxifiError("remote=ray needs Ray: pip install 'onnxifi-py[ray]'.") from None
    if ray.is_initialized():
        return ray
    try:
        address = get_ray_address_from_environment("auto", None)
        host, _, port = address.rpartition("//")[2].rpartition(":")
        # Ray would try a dead address for minutes, and take "local" as the order to start a cluster.
        socket.create_connection((host.strip("[]"), int(port)), _CONNECTING).close()
    except (OSError, ValueError):
        raise OnnxifiError(f"{_NONE}. None answers.") from None
    try:
        ray.init(address, logging_level=logging.ERROR, ignore_reinit_error=True)
    except Exception as error:
        raise OnnxifiError(
            f"The Ray cluster at {address} cannot be joined: {gist(error)}"
        ) from None
    return ray


def why_no_node(ray: Any, options: Mapping[str, Any], *, free: bool = False) -> str | None:
    """What the cluster lacks for such an actor: on any one node, or if `free`, among what is unused."""
    needs = {name: options[key] for key, name in _AMOUNTS.items() if options.get(key)}
    needs |= options["resources"] | ({} if "num_cpus" in options else {"CPU": 1})  # Ray's default
    if kind := options.get("accelerator_type"):
        needs[f"accelerator_type:{kind}"] = math.ulp(0)
    nodes = (
        [ray.available_resources()] if free else [n["Resources"] for n in ray.nodes() if n["Alive"]]
    )
    if any(all(node.get(name, 0) >= size for name, size in needs.items()) for node in nodes):
        return None
    most = {name: max((node.get(name, 0) for node in nodes), default=0) for name in needs}
    wanted = ", ".join(
        f"{name}={size:.3g} (the most is {most[name]:g})" for name, size in needs.items()
    )
    return f"No node of the Ray cluster has {'free ' if free else ''}what the backend asks for: {wanted}."
