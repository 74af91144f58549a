"""The weights and the state of one block, counted from a config alone."""

from typing import Any, NamedTuple

WIDTH_KEYS = ("hidden_size", "d_model", "n_embd")
HEAD_KEYS = ("num_attention_heads", "n_heads", "n_head")
KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads")
INNER_KEYS = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
EXPERT_KEYS = ("num_experts", "num_local_experts")
CHOSEN_KEYS = ("num_experts_per_tok", "top_k_experts")

_UNGATED = ("gpt2", "gpt_neox", "mpt", "opt", "bloom", "falcon", "gptj", "phi", "gpt_bigcode", "starcoder2")


class BlockSizes(NamedTuple):
    weights: int  # Of its linear layers.
    active_weights: int  # Those that one token is multiplied by.
    expert_weights: int
    cached_values: int  # For each token.
    recurrent_values: int  # For each sequence.


def first_of(config: dict[str, Any], *keys: str | None) -> int:
    return next((config[key] for key in keys if key and isinstance(config.get(key), int)), 0)


def block_sizes(config: dict[str, Any], index: int) -> BlockSizes:
    kinds = config.get("layer_types") or ()
    kind = kinds[index] if index < len(kinds) else "full_attention"
    width, shared = first_of(config, *WIDTH_KEYS), first_of(config, "num_kv_shared_layers")
    shares_cache = bool(shared) and index >= config["num_hidden_layers"] - shared
    cached = recurrent = 0
    if kind in ("linear_attention", "mamba", "conv"):
        mixing, recurrent = _recurrent_layer(config, width)
    else:
        mixing, cached = _attention(_of_layer(config, index, kind), width, kind, shares_cache)
    matrices = width * (2 if config.get("model_type") in _UNGATED else 3)
    inner = first_of(config, *INNER_KEYS) or width * (first_of(config, "expansion_ratio") or 4)
    experts = first_of(config, *EXPERT_KEYS) * config.get("enable_moe_block", True)
    beside = first_of(config, "shared_intermediate_size", "shared_expert_intermediate_size")
    if "enable_moe_block" in config or shared:  # Gemma 4 keeps its dense network beside the experts.
        beside = config["intermediate_size"] * (1 + bool(shares_cache and config.get("use_double_wide_mlp")))
    dense = mixing + matrices * (beside or (0 if experts else inner))
    dense += 2 * width * first_of(config, "hidden_size_per_layer_input")
    every, chosen = (
        matrices * inner * count for count in (experts, min(experts, first_of(config, *CHOSEN_KEYS)))
    )
    return BlockSizes(dense + every, dense + chosen, every, cached, recurrent)


def _of_layer(config: dict[str, Any], index: int, kind: str) -> dict[str, Any]:
    """Gemma 4's layers of full attention have other heads. Configs say so in two ways."""
    for key, changes in (config.get("per_layer_config") or {}).items():
        if int(key) == index:
            return config | changes
    if kind != "full_attention" or "global_head_dim" not in config:
        return config
    heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
    return config | {"head_dim": config["global_head_dim"]} | ({KV_HEAD_KEYS[0]: heads} if heads else {})


def _attention(config: dict[str, Any], width: int, kind: str, shares_cache: bool) -> tuple[int, int]:
    heads = first_of(config, *HEAD_KEYS)
    head_width = first_of(config, "head_dim") or width // heads
    is_multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    keys = (
        head_width * (1 if is_multi_query else first_of(config, *KV_HEAD_KEYS) or heads) * (not shares_cache)
    )
    values = 0 if config.get("attention_k_eq_v") and kind == "full_attention" else keys
    has_gate = "linear_num_value_heads" in config
    # The large Falcons repeat their keys for every head before they cache them.
    cached = heads * head_width if config.get("new_decoder_architecture") else keys
    return width * ((2 + has_gate) * heads * head_width + keys + values), 2 * cached


def _recurrent_layer(config: dict[str, Any], width: int) -> tuple[int, int]:
    """Linear attention, a state-space layer or a short convolution: its weights and its state."""
    if heads := first_of(config, "linear_num_value_heads"):
        depth, inner = config["linear_key_head_dim"], heads * config["linear_value_head_dim"]
        groups, kernel, gates = (
            config["linear_num_key_heads"],
            config.get("linear_conv_kernel_dim", 4),
            2 * heads,
        )
    elif depth := first_of(config, "mamba_d_state"):
        inner, gates = int(width * config.get("mamba_expand", 2)), first_of(config, "mamba_n_heads")
        groups, kernel = config.get("mamba_n_groups", 1), config.get("mamba_d_conv", 4)
    else:
        return 4 * width * width, width * first_of(config, "conv_L_cache")
    convolved = inner + 2 * groups * depth
    return width * (convolved + 2 * inner + gates), convolved * kernel + inner * depth
