"""The bytes that weights and caches take, on disk and in memory."""

import statistics
from dataclasses import dataclass
from typing import Any

from ovbench.models.block_sizes import HEAD_KEYS, WIDTH_KEYS, block_sizes, first_of
from ovbench.models.config import layer_count_key
from ovbench.results.schema import LLAMA_CPP, Case, Kind
from ovbench.system.console import format_bytes
from ovbench.system.errors import InputError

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
    recurrent_values: int = 0  # For each sequence, in f32.
    table_weights: int = 0  # Of the blocks' own tables of tokens.

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Sizes | None":
        width, layers = first_of(config, *WIDTH_KEYS), first_of(config, layer_count_key(config))
        vocabulary = first_of(config, "vocab_size")
        if not (width and layers and first_of(config, *HEAD_KEYS) and vocabulary):
            return None
        # A config that claims millions of layers is refused by these sizes.
        counted = min(layers, _MOST_LAYERS)
        blocks = [block_sizes(config, index) for index in range(counted)]
        weights, active, experts, cached, recurrent = (
            sum(column) * layers // counted for column in zip(*blocks, [0] * 5, strict=True)
        )
        ties = config.get("tie_word_embeddings", config.get("model_type") in _TIED)
        table = (first_of(config, "word_embed_proj_dim") or width) * vocabulary
        tables = layers * first_of(config, "hidden_size_per_layer_input") * vocabulary
        return cls(weights, table, bool(ties), cached, width, active, layers, experts, recurrent, tables)

    @property
    def weights(self) -> int:
        return self.block_weights + self.embedding_weights * (1 if self.ties_head else 2) + self.table_weights

    @property
    def token_weights(self) -> int:
        """Those that a token is multiplied by, with the head's."""
        return self.active_weights + self.embedding_weights

    def variant_bytes(self, widths: Widths) -> int:
        tables = int(self.table_weights * widths.ends)
        return widths.total(self.block_weights, self.embedding_weights, self.ties_head) + tables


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


def state_bytes(config: dict[str, Any]) -> int:
    """Of one sequence's recurrent layers. Each token reads and writes all of it."""
    sizes = Sizes.of(config)
    return 4 * sizes.recurrent_values if sizes else 0


def memory_to_run(weight_bytes: int, config: dict[str, Any], case: Case, cached_values: int = 0) -> int:
    """A cache is there twice while it grows, or passes in and out. `cached_values` replaces the config's."""
    sizes, batch = Sizes.of(config), case.batch or 1
    tokens = batch * ((case.context or 0) + (case.new_tokens or 0))
    cache = cache_bytes(cached_values or (sizes.cached_values if sizes else 0), tokens, case.kv_dtype)
    cache += batch * state_bytes(config)
    # OpenVINO's `step` is given its cache, and llama.cpp takes a prompt in pieces.
    is_one_token = case.kind is Kind.STEP and case.engine != "torch"
    at_once = batch if is_one_token or case.engine == LLAMA_CPP else batch * (case.context or 1)
    return weight_bytes + 2 * cache + activation_bytes(config, at_once, batch)


def activation_bytes(config: dict[str, Any], tokens: int, sequences: int) -> int:
    """Of one pass, with the logits of each sequence's last token."""
    sizes = Sizes.of(config)
    return _BYTES_A_WIDTH * sizes.width * tokens + 4 * config["vocab_size"] * sequences if sizes else 0
