"""Makes the PyTorch model that a config describes, with its weights or without."""

import copy
import difflib
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.initialization import no_init_weights
from transformers.utils import logging

from ovbench.models.attention import caps_attention
from ovbench.models.config import layer_count_key, text_part
from ovbench.models.unused_tensors import require_harmless, require_settings_heeded
from ovbench.system.errors import Cause, InputError, summarize

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def load_config(folder: Path | str | None, settings: dict[str, Any], trust_remote_code: bool) -> Any:
    """`folder` may hold the code of the config's class. The values are those of `settings`."""
    if folder:
        stored = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        part = stored if stored.model_type == settings.get("model_type") else stored.get_text_config()
        return type(part).from_dict(copy.deepcopy(settings) | {"_name_or_path": str(folder)})
    defaults = AutoConfig.for_model(settings["model_type"])
    for key in settings:
        # transformers takes any key, so a misspelt size would silently give its default model.
        if not hasattr(defaults, key) and (
            near := difflib.get_close_matches(key, defaults.to_dict(), 1, 0.85)
        ):
            raise InputError(f"The card's config has an unknown key '{key}'. Did you mean '{near[0]}'?")
    return AutoConfig.for_model(**copy.deepcopy(settings))


def instantiate(
    folder: Path | str | None,
    settings: dict[str, Any],
    name: str,
    trust_remote_code: bool,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Any:
    try:
        config = load_config(folder, settings, trust_remote_code)
        # On the CPU, uninitialized matrices are address space only until something touches them.
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(
                config, dtype=dtype, trust_remote_code=trust_remote_code, **_attention(settings), **options
            )
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if settings.get("auto_map") and not trust_remote_code:
            raise InputError(
                f"{name} brings its own Python code. Read it, then pass --trust-remote-code to run it.",
                Cause.REMOTE_CODE,
            ) from None
        raise InputError(
            f"transformers cannot make a causal language model from {name} ({summarize(error)[:200]}). "
            "Check its config."
        ) from None
    require_settings_heeded(model, settings, name)
    return model.eval().requires_grad_(False)


def _attention(settings: dict[str, Any]) -> dict[str, str]:
    return {"attn_implementation": "eager"} if caps_attention(settings) else {}


def load_pretrained(
    location: Path | str,
    revision: str | None,
    settings: dict[str, Any],
    precision: str,
    trust_remote_code: bool,
) -> Any:
    logging.disable_progress_bar()
    model, loaded = AutoModelForCausalLM.from_pretrained(
        location,
        config=load_config(location, settings, trust_remote_code),
        revision=revision,
        **(
            {"key_mapping": {r"^language_model\.": ""}} if settings.get("model_type") == "gemma3_text" else {}
        ),
        dtype=DTYPES[precision],
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        **_attention(settings),
    )
    for name in sorted(loaded["missing_keys"]):  # transformers would fill it with random values.
        raise InputError(
            f"{location} lacks the tensor {name}. Check that its config and weights belong together."
        )
    stored = PreTrainedConfig.get_config_dict(location, revision=revision)[0]
    key = layer_count_key(settings) or ""
    is_cut = settings.get(key) != (text_part(stored) or stored).get(key)
    require_harmless(loaded["unexpected_keys"], str(location), settings[key] if is_cut else None)
    require_settings_heeded(model, settings, str(location))
    return model
