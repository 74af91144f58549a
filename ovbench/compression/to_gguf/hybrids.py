"""How llama.cpp describes the families whose blocks may be recurrent."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ovbench.compression.to_gguf.description import (
    Description,
    pair_neighbours,
    require,
    require_rope,
    rotary,
)
from ovbench.compression.to_gguf.tensors import Tensor

_RECURRENT = "linear_attention"


def qwen3_5(architecture: str, model: Any) -> Description:
    config, rope = model.config, model.config.rope_parameters
    require(config.hidden_act == "silu" and not config.attention_bias, "another block than Qwen3.5's")
    require(config.linear_key_head_dim == config.linear_value_head_dim, "keys and values of two widths")
    require_rope(rope)
    groups, heads, width = (
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
    )
    described = rotary(architecture, config, rope)
    described.keys |= _state_keys(config.linear_conv_kernel_dim, width, groups, heads, heads * width) | {
        "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0],
        "attention.recurrent_layers": [kind == _RECURRENT for kind in config.layer_types],
        "expert_shared_feed_forward_length": getattr(config, "shared_expert_intermediate_size", 0),
    }
    # transformers keeps the value heads of one key head together. llama.cpp goes round the key heads.
    of_heads = torch.arange(heads).reshape(groups, -1).t().flatten()
    of_values = (of_heads[:, None] * width + torch.arange(width)).flatten()
    of_all = torch.cat([torch.arange(2 * groups * width), 2 * groups * width + of_values])
    described.change(lambda rows: rows[of_all], "in_proj_qkv.weight")
    described.change(lambda rows: rows[of_values], "in_proj_z.weight")
    described.change(lambda rows: rows[of_heads], "in_proj_a.weight", "in_proj_b.weight", "dt_bias")
    described.change(lambda logs: -logs[of_heads].exp(), "A_log")
    described.change(lambda gain: gain, "linear_attn.norm.weight")
    described.change(lambda gain: gain + 1, "norm.weight")
    described.changes |= {
        "conv1d.weight": lambda tensor: [tensor.changed(lambda rows: rows[of_all], shape=tensor.shape[::2])],
        "out_proj.weight": lambda tensor: [replace(tensor, input_order=of_values)],
        "shared_expert_gate.weight": lambda tensor: [replace(tensor, shape=tensor.shape[1:])],
    }
    described.names |= {
        "dt_bias": "ssm_dt.bias",
        "A_log": "ssm_a",
        "post_attention_layernorm.weight": "post_attention_norm.weight",
    }
    return described


def granite(architecture: str, model: Any) -> Description:
    config = model.config
    kinds = getattr(config, "layer_types", None) or ()
    has_experts = bool(getattr(config, "num_local_experts", 0))
    if _RECURRENT not in kinds:
        architecture = "granitemoe" if has_experts else "granite"
    require(config.hidden_act == "silu", f"the activation {config.hidden_act}")
    require_rope(config.rope_parameters)
    pair_neighbours(described := rotary(architecture, config, config.rope_parameters))
    shared = getattr(config, "shared_intermediate_size", 0)
    described.keys |= {
        "feed_forward_length": config.intermediate_size if has_experts or not shared else shared,
        "expert_shared_feed_forward_length": shared * has_experts,
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
        "rope.scaling.finetuned": getattr(config, "position_embedding_type", "rope")
        == "rope",  # Whether it turns.
    }
    described.changes["shared_mlp.input_linear.weight"] = _gate_and_up
    described.names |= {"router.weight": "ffn_gate_inp.weight"} | {
        f"shared_mlp.{ours}.weight": f"ffn_{theirs}{'_shexp' * has_experts}.weight"
        for ours, theirs in (("gate", "gate"), ("up", "up"), ("output_linear", "down"))
    }
    if _RECURRENT in kinds:
        _add_mamba(described, config)
    return described


def _add_mamba(described: Description, config: Any) -> None:
    require(config.mamba_expand == 2 and not config.mamba_proj_bias, "another Mamba layer than Granite's")
    # transformers normalizes all channels together, and llama.cpp each group.
    require(config.mamba_n_groups == 1, "several groups in its Mamba layers")
    inner = 2 * config.hidden_size
    described.keys |= _state_keys(config.mamba_d_conv, config.mamba_d_state, 1, config.mamba_n_heads, inner)
    described.keys["attention.head_count_kv"] = [
        config.num_key_value_heads * (kind != _RECURRENT) for kind in config.layer_types
    ]
    described.changes |= {
        "conv1d.weight": lambda tensor: [replace(tensor, shape=tensor.shape[::2])],
        "mamba.A_log": lambda tensor: [tensor.changed(lambda logs: -logs.exp(), shape=(*tensor.shape, 1))],
        "mamba.D": lambda tensor: [replace(tensor, shape=(*tensor.shape, 1))],
        "mamba.norm.weight": lambda tensor: [replace(tensor, shape=(1, inner))],
    }
    described.names |= {"dt_bias": "ssm_dt.bias", "A_log": "ssm_a", "mamba.D": "ssm_d"}


def _state_keys(kernel: int, depth: int, groups: int, heads: int, inner: int) -> dict[str, Any]:
    names = ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
    return {
        f"ssm.{name}": size for name, size in zip(names, (kernel, depth, groups, heads, inner), strict=True)
    }


def _gate_and_up(both: Tensor) -> Iterator[Tensor]:
    rows, inputs = both.shape[0] // 2, both.shape[1]
    yield both.changed(
        lambda all_rows: all_rows[:rows], name=both.name.replace("input_linear", "gate"), shape=(rows, inputs)
    )
    yield both.changed(
        lambda all_rows: all_rows[rows:], name=both.name.replace("input_linear", "up"), shape=(rows, inputs)
    )
