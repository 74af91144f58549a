"""All that differs between PyTorch on the CPU and on CUDA."""

from typing import Any

import torch

from ovbench.engines.looping import Work, wall_clock
from ovbench.results.schema import Gpu
from ovbench.system.energy import Meter, cpu_meter
from ovbench.system.errors import Skipped
from ovbench.system.gpu import gpu_cards, gpu_meter
from ovbench.system.machine import available_memory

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
        """Keys of the loop's report."""
        return {}


class Cuda(Cpu):
    name = "cuda"

    def __init__(self) -> None:
        # Asked before this process has a context: in a container, its id would not tell it from the others.
        cards = gpu_cards()
        if not torch.cuda.is_available():
            raise Skipped(
                "PyTorch finds no CUDA device. Run this on a machine with an NVIDIA GPU, or use --device cpu."
            )
        properties = torch.cuda.get_device_properties(0)
        self._uuid = f"GPU-{properties.uuid}"
        card = next((card for card in cards if card.uuid == self._uuid), None)
        self._gpu = Gpu(
            name=properties.name,
            memory_bytes=properties.total_memory,
            driver=cards[0].driver if cards else None,
            cuda=torch.version.cuda,
            other_processes=card.processes if card else [],
        )
        self._peaks: dict[str, float] = {}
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
        self._peaks = {key: max(peak, self._peaks.get(key, 0)) for key, peak in peaks.items()}
        bandwidth = self._bandwidth()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()  # The probe's memory is not the model's.
        return self._peaks | {"gpu": self._gpu, "bandwidth": bandwidth}

    def _bandwidth(self) -> float | None:
        torch.cuda.empty_cache()
        if self.free_bytes() < 2 * _BANDWIDTH_BYTES:
            return None
        values = torch.ones(_BANDWIDTH_BYTES // 4, device=self.name)
        return 1000 * _BANDWIDTH_BYTES / min(self.clock(values.sum) for _ in range(10))
