"""A GGUF file, as it is scored."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.artifacts.llama.library import load_model
from ovbench.engines.base import Logits
from ovbench.engines.llama_cpp.context import Shape
from ovbench.engines.llama_cpp.generator import LlamaGenerator
from ovbench.results.schema import Case

_CACHE_STEP = 256  # llama.cpp rounds its cache up to this.


@dataclass(frozen=True)
class LlamaModel:
    case: Case
    path: Path
    folder: Path

    def load_logits(self) -> tuple[Logits, str]:
        model = load_model(self.path)

        @functools.cache
        def generator(steps: int) -> LlamaGenerator:
            shape = Shape(1, steps * _CACHE_STEP, self.case.threads or 1, self.case.kv_dtype or "f16")
            return LlamaGenerator(model, shape)

        def logits(tokens: np.ndarray) -> np.ndarray:
            fitting = generator(-(-tokens.shape[1] // _CACHE_STEP))
            return np.concatenate([fitting.every_logit(row[None]) for row in tokens])

        return logits, str(self.case.inference_precision)

    def load_language_model(self) -> Any:
        raise NotImplementedError("The engine skips tasks.")
