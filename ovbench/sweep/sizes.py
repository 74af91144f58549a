"""Sizes from a config alone. A build checks its own, exact ones before it starts."""

from dataclasses import dataclass
from typing import Any

from ovbench.compress.recipe import Recipe
from ovbench.sources.config import layer_count_key

_UNGATED = ("gpt2", "gpt_neox", "mpt", "opt", "bloom", "falcon", "gptj", "phi", "gpt_bigcode", "starcoder2")


@dataclass(frozen=True)
class Sizes:
    block_weights: int
    embedding_weights: int
    ties_head: bool
    cached_values: int  # For each token.

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Sizes | None":
        def first(*keys: str | None) -> int:
            return next((config[key] for key in keys if key and isinstance(config.get(key), int)), 0)

        width, layers = first("hidden_size", "d_model", "n_embd"), first(layer_count_key(config))
        heads = first("num_attention_heads", "n_heads", "n_head")
        if not (width and layers and heads and first("vocab_size")):
            return None
        head_width = first("head_dim") or width // heads
        cached = 2 * head_width * (first("num_key_value_heads") or heads)
        inner = first("intermediate_size", "n_inner", "ffn_dim") or width * (first("expansion_ratio") or 4)
        matrices = 2 if config.get("model_type") in _UNGATED else 3
        block = width * (2 * heads * head_width + cached + matrices * inner)
        ties = config.get("tie_word_embeddings", config.get("model_type") in ("gpt2", "mpt"))
        return cls(layers * block, width * first("vocab_size"), bool(ties), layers * cached)

    def variant_bytes(self, recipe: Recipe) -> int:
        return recipe.stored_bytes(self.block_weights, self.embedding_weights, self.ties_head)
