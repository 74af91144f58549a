"""The operating systems that ovbench works on."""

import functools
import sys

from ovbench.system.console import warn
from ovbench.system.errors import InputError


@functools.cache
def require_supported_system() -> None:
    """Building and measuring need signals, links and a fork server."""
    if sys.platform == "darwin":
        warn("ovbench is not tested on macOS, and has neither its kernel nor pinning there.")
    elif sys.platform != "linux":
        raise InputError(
            f"ovbench builds and measures on Linux, and this system is {sys.platform}. "
            "Use WSL 2 or a Linux container. `ovbench report` works here."
        )
