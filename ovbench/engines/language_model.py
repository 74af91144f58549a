"""Any engine's model as one of transformers, which is what lm-eval drives."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ovbench.engines.decoding import CachedModel
from ovbench.system.model_files import GENERATION_FILE

# For whole sequences, the logits of each one's last token, or of all.
BatchLogits = Callable[[Sequence[np.ndarray], bool], np.ndarray]

_READ_KEYS = ("vocab_size", "n_positions", "max_position_embeddings", "n_ctx", "eos_token_id")


class LanguageModel(PreTrainedModel, GenerationMixin):
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, logits: BatchLogits, config: Mapping[str, Any], folder: Path) -> None:
        super().__init__(PretrainedConfig(**{key: config[key] for key in _READ_KEYS if key in config}))
        self._logits = logits
        if (folder / GENERATION_FILE).exists():
            self.generation_config = GenerationConfig.from_pretrained(folder)

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: object
    ) -> Any:
        """Only generation gives a mask. It has the whole text each time, and wants the last logits."""
        masks = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        rows = [tokens[mask.bool()].numpy() for tokens, mask in zip(input_ids, masks, strict=True)]
        logits = torch.tensor(self._logits(rows, attention_mask is not None))
        return CausalLMOutputWithPast(logits=logits.reshape(len(rows), -1, logits.shape[-1]))

    def prepare_inputs_for_generation(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: object
    ) -> dict[str, torch.Tensor]:
        return {"input_ids": input_ids, "attention_mask": attention_mask}

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


def one_at_a_time(model: CachedModel) -> BatchLogits:
    def logits(rows: Sequence[np.ndarray], last_only: bool) -> np.ndarray:
        (tokens,) = rows
        pieces = model.logits(tokens, len(tokens) - 1 if last_only else 0)
        return np.concatenate([piece.copy() for _, piece in pieces])

    return logits
