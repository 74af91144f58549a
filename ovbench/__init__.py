"""What quantization and sparsity buy an LLM on this CPU, and what they cost in quality."""

import os

from ovbench.api import compare, compress, evaluate, export, load_results, recommend, report, run, sweep
from ovbench.system.errors import InputError, OvbenchError

# OpenVINO and NNCF report usage when imported, unless this is set first. Children inherit it.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"  # Or transformers runs code from the Hub, where `kernels` is installed.

__all__ = [
    "InputError",
    "OvbenchError",
    "compare",
    "compress",
    "evaluate",
    "export",
    "load_results",
    "recommend",
    "report",
    "run",
    "sweep",
]
