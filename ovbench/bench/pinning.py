"""Applies `--sockets` and `--threads` to a case."""

from ovbench.machine import usable_cpus
from ovbench.options import RunOptions
from ovbench.results.schema import Pinning
from ovbench.results.store import Record
from ovbench.topology import place, usable_topology


def pin(record: Record, options: RunOptions) -> None:
    case, cpus = record.result.case, usable_topology()
    # More threads than CPUs cannot be pinned. They run, and get a warning.
    if not case.sockets and not (options.threads and (case.threads or 0) <= len(cpus)):
        return
    placement = place(cpus, case.sockets, case.threads if options.threads else None, usable_cpus())
    command = placement.command()
    record.result.pinning = Pinning(
        cpus=placement.cpus, nodes=placement.nodes, shares_cores=placement.shares_cores, command=command
    )
    record.correct(threads=len(placement.cpus))
    if command[0] != "numactl" and record.result.machine.numa_nodes > 1:
        record.note("Its CPUs were pinned, but not its memory. Install numactl for that.")
