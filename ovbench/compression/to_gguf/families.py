"""How llama.cpp describes each family of models that ovbench converts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ovbench.system.errors import InputError

_CONVERTER = "Convert it with llama.cpp's convert_hf_to_gguf.py, and give the .gguf file as a TARGET."
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_ALIBI_BIAS = 8.0  # transformers knows no other, so a config with another is refused.


@dataclass
class Description:
    keys: dict[str, int | float | str]  # Below the architecture's name.
    rope_factors: list[float] | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Family:
    architecture: str
    describe: Callable[[Any], Description]  # From transformers' model.
    pairs_neighbours: bool = False  # Its rotation takes neighbouring rows, where transformers' takes halves.


def refusal(config: dict[str, Any]) -> str | None:
    if not config or config.get("model_type") in FAMILIES:
        return None
    return (
        f"ovbench writes GGUF files for {', '.join(FAMILIES)}, and this model is "
        f"{config.get('model_type')}. {_CONVERTER}"
    )


def _require(is_met: bool, setting: str) -> None:
    if not is_met:
        raise InputError(f"ovbench cannot write a GGUF file for a model with {setting}. {_CONVERTER}")


def _rotary(model: Any) -> Description:
    config, rope = model.config, model.config.rope_parameters
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    _require(config.hidden_act == "silu", f"the activation {config.hidden_act}")
    _require(config.model_type != "qwen3" or not config.attention_bias, "biases in Qwen3's attention")
    _require(rope.get("partial_rotary_factor", 1) == 1, "a partial rotation")
    described = Description(
        {
            "context_length": config.max_position_embeddings,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": width,
            "attention.value_length": width,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "rope.dimension_count": width,
            "rope.freq_base": float(rope["rope_theta"]),
        }
    )
    _scale_rope(described, model, width)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides and config.model_type != "llama" else None
    if window and window < config.max_position_embeddings:
        described.notes.append(f"llama.cpp attends to all tokens, where the source sees the last {window:,}.")
    return described


def _scale_rope(described: Description, model: Any, width: int) -> None:
    rope, table = model.config.rope_parameters, model.model.rotary_emb
    kind = rope.get("rope_type", "default")
    if kind in ("linear", "yarn"):
        factor = float(rope["factor"])
        described.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
        if kind == "yarn":
            usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
            is_usual = all(rope.get(key, value) in (None, value) for key, value in usual.items())
            is_usual &= math.isclose(table.attention_scaling, 1 + 0.1 * math.log(factor))
            _require(is_usual, "unusual settings for YaRN")
            described.keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    elif kind == "llama3" and FAMILIES[model.config.model_type].architecture == "llama":
        described.rope_factors = [
            rope["rope_theta"] ** (-2 * index / width) / scaled
            for index, scaled in enumerate(table.inv_freq.tolist())
        ]
    else:  # Dynamic scaling begins past the model's limit.
        _require(kind in ("default", "dynamic"), f"the rope type {kind}")


def _gpt2(model: Any) -> Description:
    config = model.config
    _require(config.activation_function in _TANH_GELUS, f"the activation {config.activation_function}")
    _require(config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx, "rescaled attention")
    return Description(
        {
            "context_length": config.n_positions,
            "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
        }
    )


def _mpt(model: Any) -> Description:
    config, attention = model.config, model.config.attn_config
    _require(attention.softmax_scale is None, "rescaled attention")
    return Description(
        {
            "context_length": config.max_seq_len,
            "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
            "attention.max_alibi_bias": _ALIBI_BIAS,
            **({"attention.clamp_kqv": float(attention.clip_qkv)} if attention.clip_qkv else {}),
        }
    )


FAMILIES = {
    "llama": Family("llama", _rotary, pairs_neighbours=True),
    "mistral": Family("llama", _rotary, pairs_neighbours=True),
    "qwen2": Family("qwen2", _rotary),
    "qwen3": Family("qwen3", _rotary),
    "gpt2": Family("gpt2", _gpt2),
    "mpt": Family("mpt", _mpt),
}
