"""The paged graph as a model of transformers, which is what lm-eval drives."""

from typing import Any

import numpy as np
import torch
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ovbench.artifacts.paged import PagedModel


class PagedLanguageModel(PreTrainedModel, GenerationMixin):
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, config: Any, paged: PagedModel) -> None:
        config._attn_implementation = "eager"  # transformers checks it, though nothing here reads it.
        super().__init__(config)
        self._paged, self._fed = paged, list[np.ndarray]()

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: object
    ) -> Any:
        """Only generation gives a mask. It has the whole text each time, and wants the last logits."""
        is_generating = attention_mask is not None
        masks = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        rows = [tokens[mask.bool()].numpy() for tokens, mask in zip(input_ids, masks, strict=True)]
        goes_on = is_generating and [row[:-1].tolist() for row in rows] == [row.tolist() for row in self._fed]
        if not goes_on:
            self._paged.reset()
        logits = self._paged.feed([row[-1:] for row in rows] if goes_on else rows, last_only=is_generating)
        self._fed = rows
        return CausalLMOutputWithPast(logits=torch.tensor(logits).reshape(len(rows), -1, logits.shape[-1]))

    def prepare_inputs_for_generation(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: object
    ) -> dict[str, torch.Tensor]:
        return {"input_ids": input_ids, "attention_mask": attention_mask}
