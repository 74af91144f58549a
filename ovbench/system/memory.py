"""The memory that a timed process needs, counted alike for every engine. It takes Linux.

A runtime maps its weights file, and may copy the weights into a layout of its own. It never reads those
mapped pages again, and the system can take them back, so they do not count.
"""

import contextlib
import re
from pathlib import Path

_WEIGHTS = re.compile(
    r"^[0-9a-f]+-[0-9a-f]+ [^\n]*(?:\.bin|\.gguf|\.safetensors|/blobs/\w+)\n"
    r"(?:\w+:[^\n]*\n)*?Rss: +(\d+) kB\n(?:\w+:[^\n]*\n)*?Referenced: +(\d+) kB",
    re.MULTILINE | re.IGNORECASE,
)


def watch_reads(pid: int) -> None:
    """Once its model is loaded and has run. From now on, Linux marks the mapped pages that it reads."""
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/clear_refs").write_text("3")


def idle_mb(pid: int) -> float:
    """The mapped weights that it has not read since `watch_reads`."""
    with contextlib.suppress(OSError):
        mappings = _WEIGHTS.findall(Path(f"/proc/{pid}/smaps").read_text(errors="replace"))
        return sum(int(resident) - int(read) for resident, read in mappings) * 1024 / 1e6
    return 0.0


def peak_mb(pid: int) -> float | None:
    """With its idle weights."""
    # The usage that wait() reports would include the peak of the forking parent.
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024 / 1e6
    return None
