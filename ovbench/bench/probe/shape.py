"""A small model with the proportions of a large one."""

import math
from dataclasses import replace
from typing import Any

from ovbench.models.block_sizes import (
    CHOSEN_KEYS,
    EXPERT_KEYS,
    HEAD_KEYS,
    INNER_KEYS,
    KV_HEAD_KEYS,
    WIDTH_KEYS,
    first_of,
)
from ovbench.models.config import layer_count_key
from ovbench.models.overrides import SourceOverrides
from ovbench.models.sizes import Sizes
from ovbench.models.source import Source
from ovbench.results.fields import known

# In 4 bits too, so many weights are more than a processor's cache holds.
_ACTIVE_WEIGHTS, _MOST_WEIGHTS = 128e6, 260e6
_MOST_ACTIVE_IN_A_BLOCK = 80e6
_ROW_MULTIPLE = 256  # llama.cpp's K-quants take no other rows.
_PROMPT_PRODUCTS = 6e10
_RECURRENT_HEADS = ("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads")

Config = dict[str, Any]


def probe_source(source: Source) -> Source:
    config = source.config
    for key in _among(config, EXPERT_KEYS):
        config = config | {key: min(config[key], 2 * (first_of(config, *CHOSEN_KEYS) or config[key]))}
    while _is_too_wide(config) and (narrower := _halved(config)) != config:
        config = narrower
    full, narrow = known(Sizes.of(source.config)), known(Sizes.of(config))
    wanted = min(
        math.ceil(full.layers * _ACTIVE_WEIGHTS / narrow.active_weights),
        int(full.layers * _MOST_WEIGHTS / narrow.block_weights),
    )
    layers = min(config[known(layer_count_key(config))], max(wanted, _fewest_layers(config)))
    # The head keeps its share of a token's time.
    cut = SourceOverrides(synthetic=True, layers=layers).apply(
        replace(source, config=config, quantization_config={})
    )
    share = known(Sizes.of(cut.config)).active_weights / full.active_weights * full.width / narrow.width
    vocabulary = min(config["vocab_size"], _multiple(share * config["vocab_size"]))
    tokens = {key: 0 for key, value in config.items() if key.endswith("_token_id") and value is not None}
    tokens |= dict.fromkeys(_among(config, ("vocab_size_per_layer_input",)), vocabulary)
    return replace(cut, config=cut.config | tokens | {"vocab_size": vocabulary}, name="probe")


def probe_context(probe: Config, full: Config, context: int, batch: int) -> int:
    """As long as takes about a second. With fewer experts, each gets as many tokens from a shorter prompt."""
    affordable = _PROMPT_PRODUCTS / known(Sizes.of(probe)).active_weights / batch
    share = min((probe[key] / full[key] for key in _among(full, EXPERT_KEYS)), default=1)
    return min(context, max(16, 16 * int(min(share * context, affordable, 1024) / 16)))


def _fewest_layers(config: Config) -> int:
    """Two, or as many as hold one of every kind."""
    kinds = config.get("layer_types") or []
    return max(2, 1 + max(map(kinds.index, kinds), default=0))


def _is_too_wide(config: Config) -> bool:
    sizes, fewest = known(Sizes.of(config)), _fewest_layers(config)
    return max(
        sizes.active_weights / _MOST_ACTIVE_IN_A_BLOCK, fewest * sizes.block_weights / _MOST_WEIGHTS
    ) > sizes.layers  # fmt: skip


def _halved(config: Config) -> Config:
    """Its heads keep their width, and as many of them share their keys."""
    heads = config[_among(config, HEAD_KEYS)[0]]
    shared = next((config[key] for key in _among(config, KV_HEAD_KEYS)), heads)
    fewer = shared // 2 * (heads // shared) or max(1, heads // 2)
    inner = _among(config, (*INNER_KEYS, "shared_expert_intermediate_size", "shared_intermediate_size"))
    return (
        config
        | {key: config[key] * fewer // heads for key in _among(config, (*WIDTH_KEYS, "word_embed_proj_dim"))}
        | {key: max(1, config[key] * fewer // heads) for key in _among(config, _RECURRENT_HEADS)}
        | dict.fromkeys(_among(config, HEAD_KEYS), fewer)
        | dict.fromkeys(_among(config, KV_HEAD_KEYS), max(1, shared // 2))
        | {key: min(config[key], _multiple(config[key] / 2)) for key in inner}
    )


def _among(config: Config, keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if isinstance(config.get(key), int) and config[key]]


def _multiple(size: float) -> int:
    return _ROW_MULTIPLE * max(1, round(size / _ROW_MULTIPLE))
