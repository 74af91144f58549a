"""Makes the PyTorch model that a config describes, with its weights or without."""

import copy
import difflib
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from ovbench.models.adapters import ADAPTER_LINK
from ovbench.models.attention import caps_attention
from ovbench.models.config import layer_count_key
from ovbench.models.lora import AdaptedCheckpoint
from ovbench.models.quantized.settings import read_settings
from ovbench.models.text_model import TEXT_NAMES, text_part
from ovbench.models.unused_tensors import require_harmless, require_settings_heeded
from ovbench.system.errors import Cause, InputError, summarize

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_TAKEN_AND_RENAMED = ("global_head_dim", "num_global_key_value_heads")  # By Gemma 4.


def load_config(folder: Path | str | None, settings: dict[str, Any], trust_remote_code: bool) -> Any:
    """`folder` may hold the code of the config's class. The values are those of `settings`."""
    settings = PreTrainedConfig._decode_special_floats(copy.deepcopy(settings))  # JSON has no infinity.
    if folder:
        kind = settings["model_type"]
        if kind in CONFIG_MAPPING and not (trust_remote_code and settings.get("auto_map")):
            form = CONFIG_MAPPING[kind]
        else:
            stored = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            form = type(stored if stored.model_type == kind else stored.get_text_config())
        return form.from_dict(settings | {"_name_or_path": str(folder)})
    defaults = AutoConfig.for_model(settings["model_type"])
    known = {*dir(defaults), *defaults.attribute_map, *_TAKEN_AND_RENAMED}
    for key in settings:
        # transformers takes any key, so a misspelt size would silently give its default model.
        if key not in known and (near := difflib.get_close_matches(key, defaults.to_dict(), 1, 0.85)):
            raise InputError(f"The card's config has an unknown key '{key}'. Did you mean '{near[0]}'?")
    return AutoConfig.for_model(**settings)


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
        if isinstance(error, ImportError):  # Its own words hide the cause.
            cause = summarize(error.__cause__ or error)[:200]
            raise InputError(
                f"transformers cannot import the code for {name} ({cause}). "
                "Install what it lacks. torch and torchvision must come from the same index.",
                Cause.MISSING_PACKAGE,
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
    stored = PreTrainedConfig.get_config_dict(location, revision=revision)[0]
    text, is_adapted = text_part(stored), (Path(location) / ADAPTER_LINK).exists()
    model, loaded = AutoModelForCausalLM.from_pretrained(
        location,
        config=load_config(location, settings, trust_remote_code),
        revision=revision,
        ignore_mismatched_sizes=is_adapted,
        key_mapping=TEXT_NAMES if text else None,
        dtype=DTYPES[precision],
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        **_attention(settings),
    )
    for name in sorted(loaded["missing_keys"]):  # transformers would fill it with random values.
        raise InputError(
            f"{location} lacks the tensor {name}. Check that its config and weights belong together."
        )
    key = layer_count_key(settings) or ""
    is_cut = settings.get(key) != (text or stored).get(key)
    require_harmless(
        loaded["unexpected_keys"], model, str(location), settings[key] if is_cut else None, bool(text)
    )
    require_settings_heeded(model, settings, str(location))
    if is_adapted:
        _merge_adapter(model, Path(location), {mismatch[0] for mismatch in loaded["mismatched_keys"]})
    return model


def _merge_adapter(model: Any, folder: Path, resized: set[str]) -> None:
    names = {module: name for name, module in model.named_modules()}
    ends = (names[model.get_input_embeddings()], names[model.get_output_embeddings()])
    given = (folder, read_settings(None, {}, str(folder)), model.base_model_prefix, ends)
    merged = AdaptedCheckpoint(*given, ties_head=model.config.tie_word_embeddings)
    for name in dict.fromkeys([*merged.changed, *resized]):
        layer, _, part = name.rpartition(".")
        old, module = model.get_parameter(name), model.get_submodule(layer)
        merged.require(name, tuple(old.shape))
        is_transposed = isinstance(module, Conv1D)
        new = merged.read_matrix(layer, is_transposed) if old.ndim == 2 else merged.read(name)
        setattr(module, part, torch.nn.Parameter((new.t() if is_transposed else new).to(old.dtype)))
