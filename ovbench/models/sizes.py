"""The bytes that weights and caches take, on disk and in memory."""

import statistics
from dataclasses import dataclass
from typing import Any

from ovbench.models.config import layer_count_key
from ovbench.results.schema import LLAMA_CPP, Case, Kind
from ovbench.system.console import format_bytes
from ovbench.system.errors import InputError

WIDTH_KEYS = ("hidden_size", "d_model", "n_embd")
HEAD_KEYS = ("num_attention_heads", "n_heads", "n_head")
KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads")
INNER_KEYS = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
EXPERT_KEYS = ("num_experts", "num_local_experts")

_UNGATED = ("gpt2", "gpt_neox", "mpt", "opt", "bloom", "falcon", "gptj", "phi", "gpt_bigcode", "starcoder2")
_TIED = ("gpt2", "mpt", "opt", "falcon", "gemma", "gemma2", "gemma3_text")  # Unless the config says.

_CACHE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "u8": 1, "u4": 0.5, "q8_0": 34 / 32, "q4_0": 18 / 32}
_MOST_LAYERS = 1024
_MOST_WEIGHTS = 4e12
_BYTES_A_WIDTH = 100  # Of the activations, for each token.
_PACKED_BYTES = 1.55  # For each kept weight.


@dataclass(frozen=True)
class Widths:
    """Bytes for each weight."""

    blocks: float
    ends: float  # The embedding and the head.
    unties_head: bool = False

    def total(self, block_weights: int, embedding_weights: int, ties_head: bool) -> int:
        tables = 1 if ties_head and not self.unties_head else 2
        return int(block_weights * self.blocks) + int(tables * embedding_weights * self.ends)


@dataclass(frozen=True)
class Sizes:
    """Counts from a config alone."""

    block_weights: int
    embedding_weights: int
    ties_head: bool
    cached_values: int  # For each token.
    width: int
    active_weights: int  # Of the blocks, for one token.
    layers: int
    expert_weights: int  # Among those of the blocks.

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Sizes | None":
        def first(*keys: str | None) -> int:
            return next((config[key] for key in keys if key and isinstance(config.get(key), int)), 0)

        width, layers = first(*WIDTH_KEYS), first(layer_count_key(config))
        heads = first(*HEAD_KEYS)
        if not (width and layers and heads and first("vocab_size")):
            return None
        head_width = first("head_dim") or width // heads
        is_multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
        cached = 2 * head_width * (1 if is_multi_query else first(*KV_HEAD_KEYS) or heads)
        inner = first(*INNER_KEYS)
        matrices = 2 if config.get("model_type") in _UNGATED else 3
        network = width * matrices * (inner or width * (first("expansion_ratio") or 4))
        every, active = (
            layers * (width * (2 * heads * head_width + cached) + network * (experts or 1))
            for experts in (first(*EXPERT_KEYS), first("num_experts_per_tok"))
        )
        ties = config.get("tie_word_embeddings", config.get("model_type") in _TIED)
        table = (first("word_embed_proj_dim") or width) * first("vocab_size")
        in_experts = layers * network * first(*EXPERT_KEYS)
        return cls(every, table, bool(ties), layers * cached, width, active, layers, in_experts)

    @property
    def weights(self) -> int:
        return self.block_weights + self.embedding_weights * (1 if self.ties_head else 2)

    @property
    def token_weights(self) -> int:
        """Those that a token is multiplied by, with the head's."""
        return self.active_weights + self.embedding_weights

    def variant_bytes(self, widths: Widths) -> int:
        return widths.total(self.block_weights, self.embedding_weights, self.ties_head)


def shape_of(config: dict[str, Any]) -> str | None:
    """Models that differ in it are different ones, whatever they are called."""
    sizes = Sizes.of(config)
    return f"{sizes.layers}x{sizes.width}" if sizes else None


def require_plausible(config: dict[str, Any], name: str) -> None:
    """Even a model without its weights takes memory, so this comes before any is made."""
    layers, sizes = config.get(layer_count_key(config) or "", 1), Sizes.of({"vocab_size": 1} | config)
    weights = sizes.block_weights + sizes.embedding_weights if sizes else 0
    if not 1 <= layers <= _MOST_LAYERS or weights > _MOST_WEIGHTS:
        estimate = f", and needs about {format_bytes(4 * weights)} of disk in fp32" if weights > 0 else ""
        raise InputError(
            f"{name} has {layers:,} layers{estimate}. The limits are 1 to {_MOST_LAYERS:,} layers and "
            f"{_MOST_WEIGHTS / 1e12:g} trillion weights. Check its config, or use --set model.layers=N."
        )


def packing_saves(weights: float, zeros: float) -> int:
    """The bytes by which the sparse kernel's copy of int8 weights is smaller."""
    return int(max(0, weights - _PACKED_BYTES * (weights - zeros)))


def cache_bytes(cached_values: int, tokens: int, *types: str | None) -> int:
    """With two types, of keys and of values. Without one, the cache is f32."""
    return int(
        cached_values * tokens * statistics.fmean(_CACHE_BYTES.get(name or "f32", 1) for name in types)
    )


def memory_to_run(weight_bytes: int, config: dict[str, Any], case: Case, cached_values: int = 0) -> int:
    """A cache is there twice while it grows, or passes in and out. `cached_values` replaces the config's."""
    sizes, batch = Sizes.of(config), case.batch or 1
    tokens = batch * ((case.context or 0) + (case.new_tokens or 0))
    cache = cache_bytes(cached_values or (sizes.cached_values if sizes else 0), tokens, case.kv_dtype)
    # OpenVINO's `step` is given its cache, and llama.cpp takes a prompt in pieces.
    is_one_token = case.kind is Kind.STEP and case.engine != "torch"
    at_once = batch if is_one_token or case.engine == LLAMA_CPP else batch * (case.context or 1)
    return weight_bytes + 2 * cache + activation_bytes(config, at_once, batch)


def activation_bytes(config: dict[str, Any], tokens: int, sequences: int) -> int:
    """Of one pass, with the logits of each sequence's last token."""
    sizes = Sizes.of(config)
    return _BYTES_A_WIDTH * sizes.width * tokens + 4 * config["vocab_size"] * sequences if sizes else 0
