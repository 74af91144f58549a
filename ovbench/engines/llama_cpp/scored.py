"""A GGUF file, as it is scored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.artifacts.llama.library import load_model
from ovbench.engines.decoding import CachedModel
from ovbench.engines.llama_cpp.context import Context, Shape
from ovbench.results.schema import Case

_CACHE_STEP = 256  # llama.cpp rounds its cache up to this.


@dataclass(frozen=True)
class LlamaModel:
    case: Case
    path: Path
    folder: Path
    config: dict[str, Any]

    def load(self) -> CachedModel:
        # llama.cpp chooses long rope by the size of its cache, so no pass need be long for that.
        return CachedModel(_LlamaDecoder(load_model(self.path), self.case), {})

    def load_for_batches(self) -> None:
        return None


class _LlamaDecoder:
    takes_pieces = True
    _context: Context

    def __init__(self, model: Any, case: Case) -> None:
        self._model, self._case, self.precision = model, case, str(case.inference_precision)
        self._length = self._room = 0

    def rewind(self, kept: int, length: int) -> int:
        if length > self._room:
            if self._room:
                self._context.free()
            self._room, case = -(-length // _CACHE_STEP) * _CACHE_STEP, self._case
            self._context = Context(
                self._model, Shape(1, self._room, case.threads or 1, case.kv_dtype or "f16")
            )
            kept = 0
        elif kept < self._length and self._context.can_trim_far:
            self._context.trim(kept)
        elif kept < self._length:
            self._context.clear()
            kept = 0
        self._length = kept
        return kept

    def feed(self, tokens: np.ndarray, wanted: int) -> np.ndarray:
        steps, first = np.arange(len(tokens)), self._length
        self._length += len(tokens)
        return self._context.run(tokens, first + steps, np.zeros(1), steps >= len(tokens) - wanted)
