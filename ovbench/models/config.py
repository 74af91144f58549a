"""What a config.json says of a model, read without importing transformers."""

from typing import Any

from ovbench.system.errors import Cause, InputError

_LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
_LAYER_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_CAUSAL_SUFFIXES = ("ForCausalLM", "LMHeadModel")


def require_causal_lm(config: dict[str, Any], name: str) -> None:
    architectures = config.get("architectures") or []
    causal = not architectures or any(str(entry).endswith(_CAUSAL_SUFFIXES) for entry in architectures)
    if config.get("is_encoder_decoder") or not causal or not config.get("model_type"):
        kind = architectures[0] if architectures else config.get("model_type", "unknown")
        raise InputError(
            f"{name} is not a causal language model (its architecture is {kind}). "
            "Choose a decoder-only model, such as HuggingFaceTB/SmolLM2-135M."
        )


def layer_count_key(config: dict[str, Any]) -> str | None:
    return next((key for key in _LAYER_KEYS if isinstance(config.get(key), int)), None)


def context_limit(config: dict[str, Any]) -> int | None:
    """The most tokens that the model takes, if its config says."""
    return next((config[key] for key in _LIMIT_KEYS if isinstance(config.get(key), int)), None)


def require_within_limit(config: dict[str, Any], model: str, context: int, new_tokens: int | None) -> None:
    limit = context_limit(config)
    fed_back = new_tokens - 1 if new_tokens else 0
    if limit and context + fed_back > limit:
        asked = f"--context {context}" + (f" with --new-tokens {new_tokens}" if new_tokens else "")
        remedy = (
            f"Use --context {limit - fed_back} or less" if limit - fed_back >= 2 else "Ask for fewer tokens"
        )
        raise InputError(f"{asked} is past the limit of {model}, {limit} tokens. {remedy}.", Cause.BAD_SHAPE)
