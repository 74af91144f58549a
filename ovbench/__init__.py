"""What quantization and sparsity buy an LLM on this CPU, and what they cost in quality."""

import importlib
import os

# OpenVINO and NNCF report usage when imported, unless this is set first. Children inherit it.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# These packages share their names with functions. Once imported, they no longer rebind the names.
importlib.import_module("ovbench.compress")
importlib.import_module("ovbench.evaluate")
importlib.import_module("ovbench.sweep")

from ovbench.api import compress, evaluate, load_results, run, sweep  # noqa: E402
from ovbench.errors import InputError, OvbenchError  # noqa: E402

__all__ = ["InputError", "OvbenchError", "compress", "evaluate", "load_results", "run", "sweep"]
