"""How llama.cpp describes each family of models that ovbench converts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ovbench.compression.to_gguf import hybrids
from ovbench.compression.to_gguf.description import (
    TANH_GELUS,
    Description,
    note_window,
    pair_neighbours,
    require,
    require_rope,
    rotary,
    scale_yarn,
    sliding_layers,
)
from ovbench.compression.to_gguf.tensors import Tensor
from ovbench.compression.to_gguf.types import ARCHITECTURES

_ALIBI_BIAS = 8.0  # transformers knows no other, so a config with another is refused.
_LAYERS_OF_GEMMA_27B = 62


def describe(model: Any) -> Description:
    """From transformers' model."""
    architecture = ARCHITECTURES[model.config.model_type]
    return _FAMILIES.get(architecture, _like_llama)(architecture, model)


def _like_llama(architecture: str, model: Any) -> Description:
    config, rope = model.config, model.config.rope_parameters
    require(config.hidden_act == "silu", f"the activation {config.hidden_act}")
    require(rope.get("partial_rotary_factor", 1) == 1, "a partial rotation")
    require_rope(rope, "yarn", *["llama3"] * (architecture == "llama"))
    scale_yarn(described := rotary(architecture, config, rope), model)
    note_window(described, config)
    if architecture.startswith("qwen3"):
        require(not config.attention_bias, "biases in Qwen3's attention")
    if architecture == "qwen3moe":
        require(config.norm_topk_prob, "experts whose shares do not add up to one")
        require(not config.mlp_only_layers and config.decoder_sparse_step == 1, "blocks without experts")
    if architecture in ("llama", "mistral3"):
        pair_neighbours(described)
    if architecture == "mistral3":
        described.keys["attention.temperature_scale"] = float(rope.get("llama_4_scaling_beta") or 0)
    if rope.get("rope_type") == "llama3":
        width, table = described.keys["rope.dimension_count"], model.model.rotary_emb.inv_freq.tolist()
        described.add_frequency_factors(
            [rope["rope_theta"] ** (-2 * index / width) / scaled for index, scaled in enumerate(table)]
        )
    return described


def _gemma(architecture: str, config: Any, width: int) -> Description:
    require(config.hidden_activation in TANH_GELUS, f"the activation {config.hidden_activation}")
    require(not config.attention_bias, "biases in its attention")
    require_rope(near := config.rope_parameters["sliding_attention"])
    described = rotary(architecture, config, config.rope_parameters["full_attention"], width)
    described.keys |= sliding_layers(config) | {"rope.freq_base_swa": float(near["rope_theta"])}
    described.keys["final_logit_softcapping"] = float(config.final_logit_softcapping or 0)
    described.names |= {
        "post_attention_layernorm.weight": "post_attention_norm.weight",
        "pre_feedforward_layernorm.weight": "ffn_norm.weight",
    }
    return described


def _gemma3(architecture: str, model: Any) -> Description:
    config = model.config
    require(not config.attn_logit_softcapping, "capped attention")
    require_rope(config.rope_parameters["full_attention"])
    described = _gemma(architecture, config, config.head_dim)
    # llama.cpp has no key for the scale of the attention, and goes by the number of layers.
    is_largest = config.num_hidden_layers == _LAYERS_OF_GEMMA_27B
    theirs = config.hidden_size // config.num_attention_heads if is_largest else config.head_dim
    described.change(
        lambda gain: (gain + 1) * math.sqrt(theirs / config.query_pre_attn_scalar), "q_norm.weight"
    )
    described.change(lambda gain: gain + 1, "norm.weight")
    return described


def _gemma4(architecture: str, model: Any) -> Description:
    config, blocks = model.config, model.model.layers
    rope, widths = (
        config.rope_parameters["full_attention"],
        {b.self_attn.is_sliding: b.self_attn.head_dim for b in blocks},
    )
    require(rope["rope_type"] == "proportional" and rope.get("factor", 1) == 1, "another rope than Gemma 4's")
    require(config.final_logit_softcapping, "no cap on its logits")
    described = _gemma(architecture, config, widths[False])
    described.keys |= {
        "feed_forward_length": [block.mlp.down_proj.inputs for block in blocks],
        "attention.head_count_kv": [
            config.num_attention_heads // block.self_attn.num_key_value_groups for block in blocks
        ],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "rope.dimension_count": widths[False],
        **dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),
            widths[True],
        ),
    }
    turning = int(widths[False] * rope["partial_rotary_factor"] / 2)
    described.add_frequency_factors([1.0] * turning + [1e30] * (widths[False] // 2 - turning))
    described.extra += [
        Tensor.of(f"blk.{index}.layer_output_scale.weight", block.layer_scalar)
        for index, block in enumerate(blocks)
    ]
    described.changes["per_layer_model_projection.weight"] = lambda tensor: [replace(tensor, is_matrix=True)]
    described.names |= {"router.scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"}
    return described


def _phi3(architecture: str, model: Any) -> Description:
    config, rope = model.config, model.config.rope_parameters
    require(config.hidden_act == "silu", f"the activation {config.hidden_act}")
    require_rope(rope, "longrope")
    note_window(described := rotary(architecture, config, rope), config)
    if rope["rope_type"] == "longrope":
        described.keys |= {
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
            "rope.scaling.attn_factor": float(model.model.rotary_emb.attention_scaling),
        }
        for length in ("long", "short"):
            described.add_frequency_factors(rope[f"{length}_factor"], f"rope_factors_{length}")
        described.notes.append(
            "llama.cpp chooses long rope by the size of its cache, and not by the text's length."
        )
    return described


def _phi2(architecture: str, model: Any) -> Description:
    config = model.config
    require(config.hidden_act in TANH_GELUS and not config.qk_layernorm, "another block than Phi-2's")
    require(not config.tie_word_embeddings, "a tied head")
    require_rope(config.rope_parameters)
    described = rotary(architecture, config, config.rope_parameters)
    described.keys["attention.layer_norm_epsilon"] = float(config.layer_norm_eps)
    return described


def _gpt_oss(architecture: str, model: Any) -> Description:
    config = model.config
    require(not config.tie_word_embeddings, "a tied head")
    require_rope(config.rope_parameters, "yarn")
    scale_yarn(described := rotary(architecture, config, config.rope_parameters), model)
    described.keys |= sliding_layers(config)
    described.names |= {
        "post_attention_layernorm.weight": "post_attention_norm.weight",
        "self_attn.sinks": "attn_sinks.weight",
    }
    return described


def _gpt2(architecture: str, model: Any) -> Description:
    config = model.config
    require(config.activation_function in TANH_GELUS, f"the activation {config.activation_function}")
    require(config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx, "rescaled attention")
    return Description(
        architecture,
        {
            "context_length": config.n_positions,
            "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
        },
    )


def _mpt(architecture: str, model: Any) -> Description:
    config, attention = model.config, model.config.attn_config
    require(attention.softmax_scale is None, "rescaled attention")
    return Description(
        architecture,
        {
            "context_length": config.max_seq_len,
            "attention.layer_norm_epsilon": float(config.layer_norm_epsilon),
            "attention.max_alibi_bias": _ALIBI_BIAS,
            **({"attention.clamp_kqv": float(attention.clip_qkv)} if attention.clip_qkv else {}),
        },
    )


_FAMILIES: dict[str, Callable[[str, Any], Description]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi2": _phi2,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "mpt": _mpt,
    **dict.fromkeys(("qwen35", "qwen35moe"), hybrids.qwen3_5),
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), hybrids.granite),
}
