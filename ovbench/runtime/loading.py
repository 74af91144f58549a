"""OpenVINO's core, with ovbench's kernel when a graph needs it."""

from pathlib import Path

import openvino as ov


def make_core(library: Path | None) -> ov.Core:
    core = ov.Core()
    if library:
        core.add_extension(str(library))
    return core
