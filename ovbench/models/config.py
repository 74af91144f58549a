"""How many tokens a model takes, read from its config without importing transformers."""

from typing import Any

from ovbench.errors import Cause, InputError

_LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")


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
