"""Runs s.yaml on two Ray nodes with folders of their own, and kills the busy one after its first result."""

import os
import subprocess
import sys
import time
from pathlib import Path

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray would take half a minute to notice the lost node.
os.environ |= {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}


def main():
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 100_000_000, "include_dashboard": False}
    cluster, nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **small}), {}
    try:
        for name in ("node1", "node2"):
            os.environ["OVBENCH_WORKER_FOLDER"] = str(Path(name).absolute())
            nodes[name] = cluster.add_node(num_cpus=2, resources={"bench": 1}, **small)
        flags = ["--executor", "ray", "--address", cluster.address, "--format", "json"]
        with Path("rows.json").open("w") as rows:
            sweep = subprocess.Popen(
                [sys.executable, "-m", "ovbench", "sweep", "s.yaml", *flags], stdout=rows
            )
        while sweep.poll() is None and not list(Path().glob("results/*/[!.]*/*/*.json")):
            time.sleep(0.1)
        cluster.remove_node(
            next(node for name, node in nodes.items() if Path(name).exists()), allow_graceful=False
        )
        sys.exit(sweep.wait())
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
