"""A Ray cluster on this machine that can reach nothing else.

A head node asks cloud metadata addresses about itself, and finds its own address through a public
one. So it is only ever started in a network namespace that has loopback alone.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

_UNSHARE = ["unshare", "--net", *([] if os.getuid() == 0 else ["--map-root-user"])]
# A process namespace too, so that no daemon of Ray's outlives the command.
_UNSHARE += ["--pid", "--fork", "--kill-child", "--mount-proc"]
_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@cache
def is_possible() -> bool:
    """Whether such a namespace can be made here."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    return not subprocess.run([*_UNSHARE, *_WITH_LOOPBACK, "true"], capture_output=True).returncode


def run_inside(command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a command in a new namespace, with a scratch home."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        settings |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "ONNXIFI_CACHE": ""}
        environment = {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"} | settings
        return subprocess.run(
            [*_UNSHARE, *_WITH_LOOPBACK, *command], env=environment, text=True, **options
        )


def is_inside() -> bool:
    """Whether loopback is all that this process has."""
    return [name for _, name in socket.if_nameindex()] == ["lo"]


@contextlib.contextmanager
def cluster(nodes: int) -> Iterator[Any]:
    """A head that runs no actor, and so many nodes with four each of the resources "npu" and "node<number>"."""
    if not is_inside():
        raise RuntimeError("Ray is started only through run_inside.")
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 200 << 20}
    head = {"num_cpus": 0, "include_dashboard": False, **small}
    started = Cluster(initialize_head=True, head_node_args=head)
    for number in range(nodes):
        started.add_node(num_cpus=1, resources={"npu": 4, f"node{number}": 4}, **small)
    os.environ["RAY_ADDRESS"] = started.address
    try:
        yield started
    finally:
        import ray

        ray.shutdown()
        started.shutdown()
