"""What NVIDIA's management library says of this machine's GPUs. Without a driver there are none."""

import contextlib
import functools
from dataclasses import dataclass

from ovbench.system.energy import Meter

_LEAST_METERED_SECONDS = 0.5


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    memory_bytes: int
    driver: str
    processes: list[str]  # Those that compute on it.


@functools.cache
def gpu_cards() -> list[Card]:
    import pynvml

    cards = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for device in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
            uuid, name = pynvml.nvmlDeviceGetUUID(device), pynvml.nvmlDeviceGetName(device)
            memory, driver = pynvml.nvmlDeviceGetMemoryInfo(device).total, pynvml.nvmlSystemGetDriverVersion()
            cards.append(Card(uuid, name, memory, driver, []))
            with contextlib.suppress(pynvml.NVMLError):
                running = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
                cards[-1].processes.extend(f"process {process.pid}" for process in running)
    return cards


def gpu_meter(uuid: str) -> Meter | None:
    import pynvml

    try:
        device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        pynvml.nvmlDeviceGetTotalEnergyConsumption(device)
    except pynvml.NVMLError:
        return None
    return Meter(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(device) / 1e3, _LEAST_METERED_SECONDS)
