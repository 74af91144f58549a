"""OpenVINO's core, with ovbench's kernel when a graph needs it."""

import ctypes
from pathlib import Path

import openvino as ov


def make_core(library: Path | None) -> ov.Core:
    core = ov.Core()
    if library:
        ctypes.CDLL(str(library.absolute()))  # It stays loaded: a node may outlive its model and its core.
        core.add_extension(str(library))
    return core
