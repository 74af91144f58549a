"""A model of transformers with its cache, for scoring."""

from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from ovbench.models.streamed import has_plain_cache


class TorchDecoder:
    def __init__(self, model: Any, precision: str) -> None:
        self._model, self.precision, self.takes_pieces = model, precision, has_plain_cache(model)
        self._cache: DynamicCache | None = None

    def rewind(self, kept: int, length: int) -> int:
        if kept and self._cache is not None:
            self._cache.crop(kept)
            return kept
        self._cache = DynamicCache() if self.takes_pieces else None
        return 0

    @torch.no_grad()
    def feed(self, tokens: np.ndarray, wanted: int) -> np.ndarray:
        model = self._model
        given: dict[str, Any] = {"logits_to_keep": wanted} if model._supports_logits_to_keep() else {}
        given |= {"past_key_values": self._cache} if self.takes_pieces else {}
        logits = model(
            torch.tensor(tokens[None], device=model.device), use_cache=self.takes_pieces, **given
        ).logits
        return logits[0, -wanted:].float().cpu().numpy()
