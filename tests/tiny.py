"""Tiny checkpoints of real architectures, and ways to run them that owe nothing to ovbench."""

import contextlib
import copy
import functools
import io
import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np

from ovbench.system.child import call_in_child
from ovbench.system.files import stamp_of

VOCABULARY = 384
LIMIT = 128
SHARED = Path(__file__).parents[2] / "shared"

_LLAMA_LIKE = {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,  # benchmark_app takes a cache with three heads for an image.
    "max_position_embeddings": LIMIT,
}
ARCHITECTURES = {
    "llama": _LLAMA_LIKE | {"tie_word_embeddings": True},
    "qwen2": _LLAMA_LIKE,
    "mistral": _LLAMA_LIKE | {"sliding_window": 64},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": LIMIT},
    "gpt_neox": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": LIMIT,
    },
    "mpt": {"d_model": 64, "n_layers": 2, "n_heads": 4, "max_seq_len": LIMIT},
}
_EVEN = _LLAMA_LIKE | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_GEMMA = _EVEN | {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 8}
_GRANITE = _EVEN | {
    "embedding_multiplier": 6.0,
    "logits_scaling": 4.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.1,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_FALCON = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": LIMIT,
}
_QWEN3_5 = _EVEN | {
    "head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16,
    "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}  # fmt: skip
_GEMMA4 = _EVEN | {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8,
    "head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 3.0,
}  # fmt: skip
_GRANITE4 = _GRANITE | {
    "shared_intermediate_size": 128,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
# A name ends in its form after a hyphen.
NEWER = {
    "gemma2": _GEMMA | {"final_logit_softcapping": 1.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "phi3": _EVEN | {
        "pad_token_id": 0, "tie_word_embeddings": True, "original_max_position_embeddings": 16,
        "partial_rotary_factor": 0.5,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]},
    },
    "falcon": _FALCON,
    "falcon-40b": _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-rw": _FALCON | {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    "granite": _GRANITE,
    "opt": _FALCON | {"ffn_dim": 128, "word_embed_proj_dim": 32, "do_layer_norm_before": False},
    "qwen3": _EVEN | {"head_dim": 32},
    "qwen3_moe": _EVEN | _EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True},
    "mixtral": _EVEN | _EXPERTS,
    "granitemoe": _GRANITE | _EXPERTS,
    "gpt_oss": _EVEN | _EXPERTS | {"head_dim": 16, "sliding_window": 8},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | {
        "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
    "gemma4_text": _GEMMA4 | {
        "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 64, "use_double_wide_mlp": True,
    },
    "gemma4_text-moe": _GEMMA4 | {
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
        "enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64,
    },
    "ministral3": _EVEN | {"head_dim": 16, "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 8,
        "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5,
    }},
    "granitemoehybrid-dense": _GRANITE4 | {
        "layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0,
        "position_embedding_type": "rope",
    },
    "granitemoehybrid": _GRANITE4 | _EXPERTS | {"layer_types": ["mamba", "attention"]},
}  # fmt: skip
TORCH_ONLY = {
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 6},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {"state_size": 8},
    "rwkv": {"attention_hidden_size": 96},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 96, "attention_window_size": 16},
    "openai-gpt": {},
}


@functools.cache
def prose(seed, words=6000):
    random = np.random.default_rng(seed)
    syllables = ["ka", "to", "mi", "ren", "sul", "op", "vi", "no", "bench", "ar", "le", "du"]
    return " ".join("".join(random.choice(syllables, random.integers(1, 4))) for _ in range(words)) + "\n"


def make_checkpoint(folder, architecture, edit=None, config=None, **saving):
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    sizes = copy.deepcopy((ARCHITECTURES | NEWER).get(architecture, _LLAMA_LIKE) | (config or {}))
    config = AutoConfig.for_model(
        architecture if architecture in TORCH_ONLY else architecture.partition("-")[0],
        vocab_size=VOCABULARY,
        bos_token_id=0,
        eos_token_id=0,
        **sizes,
    )
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Biases start at zero and norms at one, which would hide a lost one.
        for weight in model.parameters():
            weight += (0.05 if weight.ndim == 1 else 0.04) * torch.randn_like(weight)
        # Gemma 4 learns the scale of its attention. At one, rounding changes which token it attends to.
        for name, weight in model.named_parameters():
            if architecture.startswith("gemma4") and name.endswith("q_norm.weight"):
                weight *= 0.15
        if edit:
            edit(model)
    model.save_pretrained(folder, **saving)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([prose(0)], trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(folder)
    return folder


def torch_logits(checkpoint, tokens):
    import torch

    with torch.no_grad():
        model = _torch_model(Path(checkpoint).absolute(), stamp_of(*Path(checkpoint).glob("*")))
        return model(torch.from_numpy(tokens)).logits.numpy()


@functools.lru_cache(maxsize=1)
def _torch_model(checkpoint, _version):
    import torch
    from transformers import AutoModelForCausalLM

    is_capped = "attn_logit_softcapping" in (checkpoint / "config.json").read_text()  # SDPA has no cap.
    attention = "eager" if is_capped else None
    return AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation=attention
    )


def perplexity(checkpoint, tokens):
    from scipy.special import log_softmax

    logs = log_softmax(torch_logits(checkpoint, tokens)[:, :-1].astype(np.float64), axis=-1)
    return np.exp(-np.take_along_axis(logs, tokens[:, 1:, None], axis=-1).mean())


def tokenizer_of(checkpoint):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(checkpoint)


@functools.lru_cache(maxsize=2)
def _compiled(xml, extension, _version):
    import openvino as ov

    core = ov.Core()
    if extension:
        core.add_extension(extension)
    return core.compile_model(xml, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"})


def openvino_logits(xml, tokens, prompt, extension=None):
    """Logits from a prefill of `prompt` tokens and then cached steps, with the cache inside or outside."""
    is_file = isinstance(xml, Path)
    version = is_file and stamp_of(xml, xml.with_suffix(".bin"))
    compiled = (_compiled if is_file else _compiled.__wrapped__)(xml, extension, version)
    request = compiled.create_infer_request()
    batch, length = tokens.shape
    cache = {
        port.any_name: np.zeros([batch, *(size.min_length for size in port.partial_shape[1:])], "f")
        for port in compiled.inputs
        if port.any_name.startswith(("past_key_values", "cache_params"))
    }
    names = {name for port in compiled.inputs for name in port.names}
    logits = []
    for start, stop in [(0, prompt), *((index, index + 1) for index in range(prompt, length))]:
        feed = cache | {
            "input_ids": tokens[:, start:stop],
            "attention_mask": np.ones((batch, stop), np.int64),
            "position_ids": np.tile(np.arange(start, stop), (batch, 1)),
            "beam_idx": np.arange(batch, dtype=np.int32),
        }
        outputs = request.infer({name: value for name, value in feed.items() if name in names})
        cache = {name: outputs[re.sub("past(_key_values)?", "present", name)] for name in cache}
        logits.append(outputs["logits"])
    return np.concatenate(logits, axis=1)


def scored(folder, kernel="stock", **keys):
    from ovbench.artifacts.graph_set import GraphSet
    from ovbench.artifacts.variant import Variant
    from ovbench.engines.openvino.scored import OpenVinoModel
    from ovbench.results.schema import Case

    case = Case(model="", variant="", engine="openvino", inference_precision="f32", threads=1, **keys)
    return OpenVinoModel(case, GraphSet.open(Variant.open(folder), kernel, None, folder))


def scored_logits(folder, tokens, **keys):
    return all_logits(scored(folder, **keys).load(), tokens)


def all_logits(model, tokens):
    return np.stack([np.concatenate([piece.copy() for _, piece in model.logits(row)]) for row in tokens])


def some_tokens(batch=2, length=20):
    return np.random.default_rng(1).integers(VOCABULARY, size=(batch, length))


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def command(*arguments):
    return [sys.executable, "-m", "ovbench", *map(str, arguments)]


def cli(*arguments, cwd, expect=0, env=None):
    """With `env`, even an empty one, in an interpreter of its own."""
    if env is None:
        done = _in_this_process(list(map(str, arguments)), cwd)
    else:
        done = subprocess.run(
            command(*arguments), cwd=cwd, capture_output=True, text=True, env=os.environ | env
        )
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr
    return done


def _in_this_process(arguments, cwd):
    from ovbench.cli.main import main

    stdout, code, stderr_before = io.StringIO(), 0, os.dup(2)
    with (
        tempfile.TemporaryFile("a+", buffering=1) as stderr,
        contextlib.chdir(cwd),
        mock.patch.multiple(sys, argv=["ovbench", *arguments], stdout=stdout, stderr=stderr),
    ):
        os.dup2(stderr.fileno(), 2)  # For its children.
        try:
            main()
        except SystemExit as exit:
            code = int(exit.code or 0)
        finally:
            os.dup2(stderr_before, 2)
            os.close(stderr_before)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, code, stdout.getvalue(), stderr.read())


def tool(name, *arguments, cwd):
    """Another package's command, in a child that has its libraries loaded already."""
    call_in_child(_run_tool, name, list(map(str, arguments)), cwd)


def _run_tool(name, arguments, cwd):
    os.chdir(cwd)
    sys.argv = [name, *arguments]
    metadata.entry_points(group="console_scripts")[name].load()()


def greedy_tokens(checkpoint, prompt, count):
    """Without any cache."""
    tokens = prompt
    for _ in range(count):
        tokens = np.concatenate([tokens, torch_logits(checkpoint, tokens)[:, -1:].argmax(-1)], axis=1)
    return tokens[:, prompt.shape[1] :].tolist()


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def append(path, lines):
    Path(path).write_text(f"{Path(path).read_text()}{lines}\n")


def flip_a_bit(path):
    """In place, as a failing disk would."""
    with Path(path).open("r+b") as file:
        file.seek(middle := Path(path).stat().st_size // 2)
        flipped = file.read(1)[0] ^ 16
        file.seek(middle)
        file.write(bytes([flipped]))
