"""A tensor that the architecture has no place for would be dropped, and the rest would be another model."""

import re
from collections.abc import Iterable
from typing import Any

from ovbench.models.text_model import is_of_the_text_model
from ovbench.system.errors import InputError

_HARMLESS = re.compile(
    r"""
    (^|\.)(inv_freq|cos_cached|sin_cached|position_ids|causal_mask|masked_bias|_extra_state)$  # Made afresh.
    | (^|\.)(attn|attention)\.bias$  # GPT-2's causal mask.
    | \.(k|v|q|kv|prob)_(scale|zero_point)$  # For another runtime's quantized cache.
    | \.(act|act_fn|gelu_impl|activation_fn)\.scales$  # AWQ's, which are read with the layer after them.
    | (^|\.)(v_head|mtp)\.  # Heads for training and for drafts.
    """,
    re.VERBOSE,
)
_MPT_AS_RUN = {
    "alibi": True,
    "alibi_bias_max": 8,
    "qk_ln": False,
    "qk_gn": False,
    "rope": False,
    "prefix_lm": False,
}


def require_harmless(
    unused: Iterable[str], model: Any, source_name: str, kept_layers: int | None, is_text_part: bool
) -> None:
    """With `kept_layers`, the later blocks were cut off on purpose."""
    declared = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()), "^$"]
    lost = [
        name
        for name in sorted(unused)
        if not (_HARMLESS.search(name) or _is_past(name, kept_layers) or re.search("|".join(declared), name))
        and (is_of_the_text_model(name) or not is_text_part)
    ]
    if lost:
        more = f" and {len(lost) - 1} more" * (len(lost) > 1)
        raise InputError(
            f"{source_name} holds {lost[0]}{more}, for which transformers' model of its config has no place. "
            "Without them it would be another model. Check that its config and weights belong together, "
            "or pass --trust-remote-code if it brings its own code."
        )


def require_settings_heeded(model: Any, settings: dict[str, Any], source_name: str) -> None:
    """transformers' MPT reads these, and runs the same whatever they say."""
    attention = settings.get("attn_config") or {}
    for key, usual in _MPT_AS_RUN.items() if type(model).__name__ == "MptForCausalLM" else ():
        if attention.get(key, usual) != usual:
            raise InputError(
                f"{source_name} has attn_config.{key} {attention[key]}, which transformers would not heed. "
                "Pass --trust-remote-code if it brings its own code, or measure a GGUF file of it."
            )


def _is_past(name: str, layers: int | None) -> bool:
    block = re.search(r"\.(\d+)\.", name)
    return bool(layers and block and int(block[1]) >= layers)
