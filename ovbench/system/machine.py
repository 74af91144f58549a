"""What this machine has, within the limits of its container."""

import functools
import math
import os
import platform
import shutil
from importlib import metadata
from pathlib import Path

import psutil
from pydantic import BaseModel

from ovbench.system.console import format_bytes
from ovbench.system.errors import Cause, InputError
from ovbench.system.topology import latency_cores, usable_topology

_RECORDED_PACKAGES = ("ovbench", "openvino", "nncf", "optimum-intel", "transformers", "torch", "numpy")
_RECORDED_FLAGS = (
    "avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512bw", "avx512_vnni", "avx512_bf16", "avx512_fp16",
    "amx_int8", "amx_bf16", "amx_fp16", "asimd", "asimddp", "asimdhp", "i8mm", "bf16", "sve",
)  # fmt: skip
_HALF_FLOAT_FLAGS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "f16": {"avx512_fp16", "amx_fp16", "asimdhp"},
}
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class Machine(BaseModel):
    cpu: str
    architecture: str
    system: str
    isa: list[str]
    physical_cores: int
    logical_cpus: int
    usable_cpus: int
    cpu_quota: float | None = None  # The container's, in CPUs.
    numa_nodes: int
    memory_bytes: int
    versions: dict[str, str]

    @property
    def label(self) -> str:
        vector_unit = next(
            (
                flag
                for flag in ("amx_int8", "avx512_vnni", "avx512f", "avx_vnni", "avx2", "asimd")
                if flag in self.isa
            ),
            self.architecture,
        )
        return f"{self.cpu}, {self.usable_cpus} CPU{'s' * (self.usable_cpus != 1)}, {vector_unit}"

    @property
    def has_amx(self) -> bool:
        return "amx_int8" in self.isa

    @property
    def has_avx2_only(self) -> bool:
        return "avx2" in self.isa and not {"avx512f", "avx_vnni"} & set(self.isa)

    @property
    def int8_can_saturate(self) -> bool:
        """Before VNNI, x86 adds pairs of u8 x i8 products in 16 bits."""
        return self.architecture in ("x86_64", "AMD64") and not {"avx_vnni", "avx512_vnni"} & set(self.isa)

    def computes_in(self, precision: str) -> bool:
        """Whether the CPU has arithmetic for f32, f16 or bf16."""
        return precision == "f32" or bool(_HALF_FLOAT_FLAGS[precision] & set(self.isa))

    def default_threads(self, hint: str) -> int:
        if hint == "throughput":
            return self.usable_cpus
        return max(1, min(self.usable_cpus, latency_cores(usable_topology()) or self.physical_cores))


@functools.cache
def this_machine() -> Machine:
    name, flags = _cpu_name_and_flags()
    logical = psutil.cpu_count() or 1
    return Machine(
        cpu=name or platform.machine(),
        architecture=platform.machine(),
        system=f"{platform.system()} {platform.release()}",
        isa=[flag for flag in _RECORDED_FLAGS if flag.replace("_", "") in flags],
        physical_cores=psutil.cpu_count(logical=False) or logical,
        logical_cpus=logical,
        usable_cpus=usable_cpus(),
        cpu_quota=_cpu_quota(),
        numa_nodes=_numa_nodes_with_cpus(),
        memory_bytes=min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())]),
        versions=package_versions(),
    )


def _cpu_name_and_flags() -> tuple[str | None, set[str]]:
    """py-cpuinfo takes a second, so it is asked only where Linux does not name the CPU."""
    listing = Path("/proc/cpuinfo")
    first = listing.read_text().partition("\n\n")[0].splitlines() if listing.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first)}
    name, flags = fields.get("model name"), fields.get("flags", "").split()
    if not (name and flags):
        import cpuinfo

        info = cpuinfo.get_cpu_info()
        name, flags = info.get("brand_raw"), info.get("flags", [])
    return name, {flag.replace("_", "") for flag in flags}


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, math.ceil(_cpu_quota() or allowed))


def _cpu_quota() -> float | None:
    quotas = []
    for group in _control_groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(
            group / "cpu.cfs_period_us"
        )
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())])


def free_disk(folder: Path) -> int:
    absolute = folder.absolute()
    return shutil.disk_usage(next(path for path in (absolute, *absolute.parents) if path.exists())).free


def require_disk(folder: Path, needed: int, work: str) -> None:
    free = free_disk(folder)
    if needed > free:
        raise InputError(
            f"{work} needs about {format_bytes(needed)} of disk in {folder}, "
            f"and {format_bytes(free)} is free. Free some space or use a folder on another disk.",
            Cause.DISK,
        )


def _memory_limits() -> list[tuple[int, int]]:
    """The limit of each enclosing control group, and its use apart from the page cache."""
    limits = []
    for group in _control_groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=False))
            limits.append((int(limit[0]), int(usage.get("anon") or usage.get("total_rss") or 0)))
    return limits


def _control_groups(controller: str) -> list[Path]:
    """This process's control group and those above it, for cgroup v2 and v1."""
    groups = [_CGROUP_ROOT, _CGROUP_ROOT / controller]
    for entry in _words(Path("/proc/self/cgroup")):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            groups += [
                _CGROUP_ROOT / (controller if controllers else "") / part
                for part in (relative, *relative.parents)
            ]
    return groups


def _numa_nodes_with_cpus() -> int:
    return sum(bool(_words(cpus)) for cpus in Path("/sys/devices/system/node").glob("node*/cpulist")) or 1


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
