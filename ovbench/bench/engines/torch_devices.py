"""All that differs between PyTorch on the CPU and on CUDA."""

import subprocess
from typing import Any

import torch

from ovbench.bench.energy import Meter, cpu_meter, gpu_meter
from ovbench.bench.engines.loops import Work, wall_clock
from ovbench.errors import Skipped
from ovbench.machine import available_memory
from ovbench.results.schema import Gpu

_BANDWIDTH_BYTES = 1 << 30


class Cpu:
    name = "cpu"

    def clock(self, work: Work) -> float:
        return wall_clock(work)

    def meter(self) -> Meter | None:
        return cpu_meter()

    def free_bytes(self) -> int:
        return available_memory()

    def facts(self) -> dict[str, Any]:
        """Keys of the loop's report, once the timing is over."""
        return {}


class Cuda(Cpu):
    name = "cuda"

    def __init__(self) -> None:
        # Asked before this process has a context: in a container, its id would not tell it from the others.
        processes = _query("compute-apps", "gpu_uuid,process_name,used_memory")
        if not torch.cuda.is_available():
            raise Skipped(
                "PyTorch finds no CUDA device. Run this on a machine with an NVIDIA GPU, or use --device cpu."
            )
        properties = torch.cuda.get_device_properties(0)
        self._uuid = f"GPU-{properties.uuid}"
        self._gpu = Gpu(
            name=properties.name,
            memory_bytes=properties.total_memory,
            driver=next((fields[0] for fields in _query("gpu", "driver_version")), None),
            cuda=torch.version.cuda,
            other_processes=[" ".join(rest) for uuid, *rest in processes if uuid == self._uuid],
        )
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def clock(self, work: Work) -> float:
        start, end = self._events
        torch.cuda.synchronize()
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    def meter(self) -> Meter | None:
        return gpu_meter(self._uuid)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def facts(self) -> dict[str, Any]:
        peaks = {
            "peak_gpu_allocated_mb": torch.cuda.max_memory_allocated() / 1e6,
            "peak_gpu_reserved_mb": torch.cuda.max_memory_reserved() / 1e6,
        }
        return peaks | {"gpu": self._gpu, "bandwidth": self._bandwidth()}

    def _bandwidth(self) -> float | None:
        torch.cuda.empty_cache()
        if self.free_bytes() < 2 * _BANDWIDTH_BYTES:
            return None
        values = torch.ones(_BANDWIDTH_BYTES // 4, device=self.name)
        return 1000 * _BANDWIDTH_BYTES / min(self.clock(values.sum) for _ in range(10))


def _query(subject: str, fields: str) -> list[list[str]]:
    try:
        command = ["nvidia-smi", f"--query-{subject}={fields}", "--format=csv,noheader"]
        lines = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.split(", ") for line in lines if line]
