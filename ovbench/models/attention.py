"""What a config says of a model's attention, where runtimes would otherwise compute something else."""

import math
from typing import Any

from ovbench.models.sizes import Sizes, state_bytes


def caps_attention(config: dict[str, Any]) -> bool:
    """As Gemma 2 does. Fused attention has no such cap, in PyTorch or in OpenVINO."""
    return bool(config.get("attn_logit_softcapping", config.get("model_type") == "gemma2"))


def rope_switch(config: dict[str, Any]) -> int | None:
    """With long rope, a sequence of more tokens than this has other frequencies at all its positions."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if "long_factor" not in rope:
        return None
    return config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")


def reuses_prefixes(config: dict[str, Any]) -> bool:
    """With recurrent layers, GenAI's prefix cache lets requests overwrite each other's states."""
    return not (rope_switch(config) or state_bytes(config))


def sliding_window(config: dict[str, Any]) -> int | None:
    return config.get("sliding_window") if config.get("use_sliding_window", True) else None


def alibi_slopes(config: dict[str, Any]) -> list[float]:
    """For each head, where OpenVINO's paged attention does not find them in the graph by itself."""
    kind, sizes = config.get("model_type"), Sizes.of(config)
    if not (sizes and (kind == "mpt" or (kind == "falcon" and config.get("alibi")))):
        return []
    heads = config.get("n_heads") or config.get("num_attention_heads") or config["n_head"]
    whole = 2 ** int(math.log2(heads))
    steps = [*range(1, whole + 1), *(step + 0.5 for step in range(heads - whole))]
    scale = math.sqrt(sizes.width / heads) if kind == "falcon" else 1  # Falcon adds them before it scales.
    return [2 ** (-8 * step / whole) / scale for step in steps]
