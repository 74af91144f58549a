"""What a GGUF file says of its model, and the part of that which most families share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ovbench.compression.to_gguf.tensors import Tensor
from ovbench.compression.to_gguf.types import CONVERTER
from ovbench.system.errors import InputError

TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


@dataclass
class Description:
    architecture: str
    keys: dict[str, Any]  # Below the architecture's name.
    extra: list[Tensor] = field(default_factory=list)
    # For the tensors whose names end so: what takes their place, and the name of that within its block.
    changes: dict[str, Callable[[Tensor], Iterable[Tensor]]] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # Where the gguf package has none, or another.
    notes: list[str] = field(default_factory=list)

    def change(self, change: Callable[[torch.Tensor], torch.Tensor], *ends: str) -> None:
        self.changes |= dict.fromkeys(ends, lambda tensor: [tensor.changed(change)])

    def add_frequency_factors(self, factors: list[float], name: str = "rope_freqs") -> None:
        self.extra.append(Tensor.of(f"{name}.weight", torch.tensor(factors, dtype=torch.float32)))


def require(is_met: object, setting: str) -> None:
    if not is_met:
        raise InputError(f"ovbench cannot write a GGUF file for a model with {setting}. {CONVERTER}")


def rotary(architecture: str, config: Any, rope: dict[str, Any], width: int | None = None) -> Description:
    """A model with RMS norms and rotary positions. `width` is that of a head."""
    width = width or getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    keys = {
        "context_length": config.max_position_embeddings,
        "attention.head_count_kv": config.to_dict()["num_key_value_heads"],
        "attention.key_length": width,
        "attention.value_length": width,
        "attention.layer_norm_rms_epsilon": float(getattr(config, "rms_norm_eps", 0)),
        "rope.dimension_count": int(width * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if (kind := rope.get("rope_type")) in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return Description(architecture, keys)


def require_rope(rope: dict[str, Any], *more: str) -> None:
    """Dynamic scaling begins past the model's limit."""
    kind = rope.get("rope_type", "default")
    require(kind in ("default", "dynamic", "linear", *more), f"the rope type {kind}")


def scale_yarn(described: Description, model: Any) -> None:
    """llama.cpp scales the rotation by its own formula, and then by this factor."""
    rope = model.config.rope_parameters
    if rope.get("rope_type") != "yarn":
        return
    usual = {"beta_fast": 32, "beta_slow": 1}
    require(all(rope.get(key) in (None, value) for key, value in usual.items()), "unusual settings for YaRN")
    factor = model.model.rotary_emb.attention_scaling / (1 + 0.1 * math.log(rope["factor"]))
    described.keys |= {} if math.isclose(factor, 1) else {"rope.scaling.attn_factor": factor}
    if rope.get("truncate") is False:
        described.notes.append("llama.cpp rounds the range that YaRN scales, which the source does not.")


def pair_neighbours(described: Description) -> None:
    """Its rotation takes neighbouring rows, where transformers' takes halves."""
    half = described.keys["rope.dimension_count"] // 2
    ends = (f"attn.{layer}_proj.{part}" for layer in "qk" for part in ("weight", "bias"))
    described.change(lambda rows: rows.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2), *ends)


def note_window(described: Description, config: Any) -> None:
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides and config.model_type != "llama" else None
    if window and window < config.max_position_embeddings:
        described.notes.append(f"llama.cpp attends to all tokens, where the source sees the last {window:,}.")


def sliding_layers(config: Any) -> dict[str, Any]:
    return {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
    }
