"""The engines, by the name that --engine takes."""

from typing import Any

from ovbench.engines.base import Engine
from ovbench.engines.benchmark_app.engine import BenchmarkApp
from ovbench.engines.endpoint.engine import EndpointEngine
from ovbench.engines.genai.engine import GenAi
from ovbench.engines.llama_cpp.engine import LlamaCpp
from ovbench.engines.openvino.engine import OpenVino
from ovbench.engines.torch.engine import Torch

ENGINES: dict[str, type[Engine[Any]]] = {
    engine.name: engine for engine in (BenchmarkApp, OpenVino, Torch, LlamaCpp, GenAi, EndpointEngine)
}
