"""Which CPUs and memory nodes a case is pinned to."""

import functools
import itertools
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbench.system.errors import Skipped


@dataclass(frozen=True)
class Cpu:
    number: int
    socket: int
    core: int
    node: int
    is_efficient: bool = False  # One of a hybrid CPU's small cores.


@dataclass(frozen=True)
class Placement:
    cpus: tuple[int, ...]
    nodes: tuple[int, ...]
    shares_cores: bool

    def command(self) -> list[str]:
        """What goes before a program. numactl binds memory too, where it is installed and allowed to."""
        cpus, nodes = (",".join(map(str, numbers)) for numbers in (self.cpus, self.nodes))
        for command in (("numactl", f"--physcpubind={cpus}", f"--membind={nodes}"), ("taskset", "-c", cpus)):
            if _works(command):
                return list(command)
        raise Skipped("Pinning needs numactl or taskset. Install one, or leave out --sockets and --threads.")


def read_cpus(root: Path, allowed: Collection[int]) -> list[Cpu]:
    def read(folder: Path, name: str, default: int) -> int:
        path = folder / "topology" / name
        return int(path.read_text()) if path.exists() else default

    small = root.parents[1] / "cpu_atom/cpus"
    efficient = _numbers(small.read_text()) if small.exists() else set()
    folders = {number: root / f"cpu{number}" for number in sorted(allowed)}
    return [
        Cpu(
            number,
            read(folder, "physical_package_id", 0),
            read(folder, "core_id", number),
            next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0),
            number in efficient,
        )
        for number, folder in folders.items()
    ]


def latency_cores(cpus: Sequence[Cpu]) -> int:
    """As OpenVINO's latency hint chooses for an LLM: one socket's cores, without the small ones."""
    fast = [cpu for cpu in cpus if not cpu.is_efficient] or cpus
    return max(
        Counter(socket for socket, *_ in {(cpu.socket, cpu.node, cpu.core) for cpu in fast}).values(),
        default=0,
    )


@functools.cache
def last_level_cache_bytes(root: Path = Path("/sys/devices/system/cpu")) -> int | None:
    """Of all the machine's caches of the highest level together."""
    try:
        caches = {
            tuple((folder / name).read_text().strip() for name in ("level", "shared_cpu_list", "size"))
            for folder in root.glob("cpu[0-9]*/cache/index[0-9]*")
        }
        return (
            sum(1024 * int(size.removesuffix("K")) for level, _, size in caches if level == max(caches)[0])
            or None
        )
    except (OSError, ValueError):
        return None


def _numbers(listing: str) -> set[int]:
    """Of Linux's `0-3,8`."""
    spans = (part.split("-") for part in listing.strip().split(",") if part)
    return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}


@functools.cache
def usable_topology() -> tuple[Cpu, ...]:
    """Empty where processes cannot be pinned."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return tuple(read_cpus(Path("/sys/devices/system/cpu"), allowed))


def place(cpus: Sequence[Cpu], sockets: int | None, threads: int | None, quota: int) -> Placement:
    """Whole cores before their second threads, evenly from each socket, and node by node within one.

    Without `sockets`, as few as hold the threads. Without `threads`, one for each core, within the quota.
    """
    seen: dict[tuple[int, int, int], int] = {}
    by_socket: dict[int, list[tuple[int, int, Cpu]]] = {}
    for cpu in cpus:
        sibling = seen[cpu.socket, cpu.node, cpu.core] = seen.get((cpu.socket, cpu.node, cpu.core), -1) + 1
        by_socket.setdefault(cpu.socket, []).append((sibling, cpu.node, cpu))
    ranked = sorted(
        (sorted(cores, key=lambda entry: entry[:2]) for cores in by_socket.values()), key=len, reverse=True
    )
    cores = list(itertools.accumulate(sum(sibling == 0 for sibling, _, _ in cpu) for cpu in ranked))
    if sockets is None:
        sockets = next((count for count, held in enumerate(cores, 1) if held >= (threads or 1)), len(ranked))
    if not 0 < sockets <= len(ranked):
        raise Skipped(f"It needs {sockets} sockets, and this machine offers {len(ranked)}.")
    dealt = [entry for turn in itertools.zip_longest(*ranked[:sockets]) for entry in turn if entry]
    threads = threads or min(cores[sockets - 1], quota)
    if not sockets <= threads <= len(dealt):
        raise Skipped(
            f"{threads} threads do not fit {sockets} socket(s) with {len(dealt)} CPUs. Change --threads."
        )
    chosen = sorted(dealt, key=lambda entry: entry[0])[:threads]
    return Placement(
        tuple(sorted(cpu.number for _, _, cpu in chosen)),
        tuple(sorted({node for _, node, _ in chosen})),
        any(sibling for sibling, _, _ in chosen),
    )


@functools.cache
def _works(command: tuple[str, ...]) -> bool:
    return (
        bool(shutil.which(command[0]))
        and not subprocess.run([*command, "true"], capture_output=True).returncode
    )
