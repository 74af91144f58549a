"""Starts a Ray cluster or joins one, and says what is wrong when that fails."""

import os
import re
import socket
from typing import Any

from ovbench.sweeping import shipping
from ovbench.system.errors import InputError, summarize
from ovbench.system.machine import usable_cpus

_SECONDS_TO_CONNECT = 10
_REMEDIES = {
    r"version mismatch|python.* version": "Use the cluster's versions of Ray and of Python, to the patch.",
    r"ray\[client\]|grpc": "A ray:// address needs `pip install 'ray[client]'`.",
    r"no node info|none of these match|raylet": (
        "The sweep must start on one of its nodes. Join it with `ray start --address`, or use ray://."
    ),
}


def connect(address: str | None, queue: dict[str, float]) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address:
        _require_listening(address)
    else:
        # Ray would kill a whole group. The kernel kills the one process that is too large.
        os.environ["RAY_memory_monitor_refresh_ms"] = "0"  # noqa: SIM112
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps the cluster on loopback.
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  By default, anything else would starve a case.
    try:
        import ray
    except ImportError:
        raise InputError(
            "--executor ray needs Ray. In ovbench's clone, run `pip install '.[ray]'`."
        ) from None
    local = (
        {}
        if address
        else {
            "include_dashboard": False,
            "num_cpus": usable_cpus(),
            "object_store_memory": 2 * shipping.LARGEST_SHIPPED,
        }
    )
    try:
        ray.init(address or "local", logging_level="ERROR", **local)
    except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
        raise _explain(error, address) from None
    if not matching_nodes(ray, queue):
        offered = {
            name
            for node in ray.nodes()
            if node["Alive"]
            for name in node["Resources"]
            if not name.startswith("node:")
        }
        ray.shutdown()
        raise InputError(
            f"No node has what `queue` asks for ({', '.join(queue)}). "
            f"The cluster offers: {', '.join(sorted(offered))}."
        )
    return ray


def matching_nodes(ray: Any, queue: dict[str, float]) -> dict[str, dict[str, float]]:
    return {
        node["NodeID"]: node["Resources"]
        for node in ray.nodes()
        if node["Alive"]
        and all(node["Resources"].get(name, 0) >= amount for name, amount in ({"CPU": 1} | queue).items())
    }


def _require_listening(address: str) -> None:
    """Ray itself would try for minutes."""
    if match := re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d{1,5})", address):
        try:
            socket.create_connection((match[1], int(match[2])), _SECONDS_TO_CONNECT).close()
        except (OSError, OverflowError) as error:
            raise InputError(
                f"Cannot reach Ray at {address} ({summarize(error)}). Check --address, and that it runs."
            ) from None


def _explain(error: Exception, address: str | None) -> InputError:
    cause = summarize(error)
    remedies = (
        remedy for pattern, remedy in _REMEDIES.items() if address and re.search(pattern, cause.lower())
    )
    remedy = next(remedies, "Check --address." if address else "Use --executor local.")
    return InputError(f"Cannot use Ray at {address or 'this machine'} ({cause[:240]}). {remedy}")
