"""A hash of what a figure depends on beside its case: the machine, the installed code, and their switches."""

import contextlib
import functools
import os
from importlib import metadata
from pathlib import Path

from ovbench.system.files import hash_json
from ovbench.system.gpu import gpu_cards
from ovbench.system.machine import this_machine

_PACKAGES = ("openvino", "openvino-genai", "llama-cpp-python", "torch", "transformers", "lm-eval", "numpy")
_VARIABLES = (
    "OVBENCH_SPARSE_",
    "ONEDNN_",
    "DNNL_",
    "OV_",
    "GGML_",
    "LLAMA_",
    "OMP_",
    "ATEN_",
    "CUDA_",
    "CXX",
)


def environment_hash(device: str) -> str:
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    cards = [card.uuid for card in gpu_cards()] if device == "cuda" else []
    return hash_json([this_machine().model_dump(), cards, variables, _installed_code()])


@functools.cache
def _installed_code() -> str:
    """By content, as llama.cpp's builds and ovbench's commits share their version numbers."""
    package, records = Path(__file__).parents[1], []
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed = metadata.distribution(name)
            records += [installed.version, installed.read_text("RECORD") or ""]
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.?pp")])
    return hash_json([records, [path.read_text() for path in sources]])
