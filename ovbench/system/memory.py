"""The memory that a timed process needs, counted alike for every engine. It takes Linux.

A runtime maps its weights file, and may copy the weights into a layout of its own. It never reads those
mapped pages again, and the system can take them back, so they do not count.
"""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_WEIGHTS = re.compile(
    r"^(\w+)-(\w+) (\S+) .*(?:\.bin|\.gguf|\.safetensors|/blobs/\w+)\n((?:\w+:.*\n)*)",
    re.MULTILINE | re.IGNORECASE,
)


class _Mapping(NamedTuple):
    start: int
    end: int
    is_read_only: bool
    kilobytes: dict[str, int]


def watch_reads(pid: int) -> None:
    """Once its model is loaded and has run. From now on, Linux marks the mapped pages that it reads."""
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/clear_refs").write_text("3")


def idle_mb(short_pass: Callable[[], object], reads_all: bool) -> float:
    """The weights that this process maps and does not read. It may run slower afterwards.

    Over minutes, pages get marked that it never read. So where one pass `reads_all` that any does, that pass
    decides, and otherwise all that was read since `watch_reads`.
    """
    if not (mappings := _mapped_weights()):
        return 0
    short_pass()  # For a new shape, a runtime may copy the weights once more.
    coarse = fine = _read_by(short_pass)
    # One small constant marks a whole huge page. A pass in small ones shows by how much.
    if huge := [one for one in mappings if one.is_read_only and one.kilobytes.get("FilePmdMapped")]:
        advise = ctypes.CDLL(None).madvise
        for mapping in huge:
            for advice in (mmap.MADV_NOHUGEPAGE, mmap.MADV_DONTNEED):
                advise(ctypes.c_void_p(mapping.start), ctypes.c_size_t(mapping.end - mapping.start), advice)
        short_pass()  # It maps them again, with their neighbours.
        fine = _read_by(short_pass)
    read = fine if reads_all else _megabytes(mappings, "Referenced") - max(0, coarse - fine)
    return _megabytes(mappings, "Rss") - read


def peak_mb(pid: int) -> float | None:
    """With its idle weights. The usage that wait() reports would include the peak of the forking parent."""
    return _status_mb(pid, "VmHWM")


def mapped_mb(pid: int) -> float:
    return _status_mb(pid, "RssFile") or 0


def _status_mb(pid: int, name: str) -> float | None:
    with contextlib.suppress(OSError):
        found = re.search(rf"{name}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
        return int(found[1]) * 1024 / 1e6 if found else None
    return None


def _read_by(work: Callable[[], object]) -> float:
    watch_reads(os.getpid())
    # The processor marks only pages that its TLB lacks, and unmapping this much empties that.
    with mmap.mmap(-1, 1 << 20) as spare:
        spare.write(bytes(len(spare)))
    work()
    return _megabytes(_mapped_weights(), "Referenced")


def _mapped_weights() -> list[_Mapping]:
    listing = ""
    with contextlib.suppress(OSError):
        listing = Path("/proc/self/smaps").read_text(errors="replace")
    return [
        _Mapping(
            int(start, 16),
            int(end, 16),
            "w" not in rights,
            {name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", sizes)},
        )
        for start, end, rights, sizes in _WEIGHTS.findall(listing)
    ]


def _megabytes(mappings: list[_Mapping], name: str) -> float:
    return sum(mapping.kilobytes.get(name, 0) for mapping in mappings) * 1024 / 1e6
