"""How fast this machine reads memory, which bounds decoding: each token reads every weight once."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ovbench.system.machine import available_memory

_BYTES_A_THREAD = 256 << 20  # Far more than a core's share of any cache.
_MOST_BYTES = 4 << 30
_PASSES = 7


def measure_bandwidth(threads: int, cpus: tuple[int, ...] = ()) -> float:
    """Bytes a second, in the best pass. NumPy's maximum is vectorized, and releases the interpreter.

    On the `cpus` that a case is pinned to. Each thread fills its own part, so that lies on their nodes too.
    """
    words = min(_BYTES_A_THREAD * threads, _MOST_BYTES, available_memory() // 4) // threads // 4
    with ThreadPoolExecutor(
        threads, initializer=(lambda: os.sched_setaffinity(0, cpus)) if cpus else None
    ) as pool:
        parts = list(pool.map(lambda _: np.ones(words, np.int32), range(threads)))
        seconds = []
        for _ in range(_PASSES):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - started)
    return 4 * words * threads / min(seconds)
