"""The workloads, by the name that --workload takes."""

from ovbench.bench.workloads.base import Workload
from ovbench.bench.workloads.generate import Generate
from ovbench.bench.workloads.serve.workload import Serve
from ovbench.bench.workloads.step import Step

WORKLOADS: dict[str, type[Workload]] = {workload.name: workload for workload in (Step, Generate, Serve)}
