"""A context of llama.cpp: its cache, and one pass over any mix of sequences."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovbench.artifacts.llama.library import failure, llama, vocabulary_size

MOST_SEQUENCES = 256


@dataclass(frozen=True)
class Shape:
    sequences: int
    tokens: int  # Of each.
    threads: int
    cache_type: str = "f16"
    flash_attention: bool | None = None  # None leaves it to llama.cpp.
    tokens_at_once: int = 2048  # As in llama.cpp's own programs.


class Context:
    def __init__(self, model: Any, shape: Shape) -> None:
        self._llama, self._vocabulary, size = llama(), vocabulary_size(model), shape.tokens_at_once
        self._context = _new_context(model, shape)
        self._memory = self._llama.llama_get_memory(self._context)
        self.can_trim = not (
            self._llama.llama_model_is_recurrent(model) or self._llama.llama_model_is_hybrid(model)
        )
        # A sliding window's cache has lost what an earlier position needs.
        self.can_trim_far = self.can_trim and not self._llama.llama_model_n_swa(model)
        # The batch points into these arrays, so that no Python loop over tokens is timed.
        self._arrays: dict[str, np.ndarray] = {
            "token": np.zeros(size, np.int32),
            "pos": np.zeros(size, np.int32),
            "logits": np.zeros(size, np.int8),
            "n_seq_id": np.ones(size, np.int32),
        }
        self._owners, self._batch = np.zeros(size, np.int32), self._llama.llama_batch()
        self._arrays["seq_id"] = self._owners.ctypes.data + 4 * np.arange(size, dtype=np.intp)
        for name, array in self._arrays.items():
            setattr(self._batch, name, ctypes.cast(array.ctypes.data, type(getattr(self._batch, name))))

    def trim(self, length: int, sequence: int = -1) -> None:
        """By default, all sequences."""
        if not self._llama.llama_memory_seq_rm(self._memory, sequence, length, -1):
            raise failure("trim this model's cache")

    def copy(self, source: int, target: int) -> None:
        """All of a sequence's cache, in place of the other's."""
        self.trim(0, target)
        self._llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def clear(self) -> None:
        self._llama.llama_memory_clear(self._memory, False)

    def free(self) -> None:
        self._llama.llama_free(self._context)

    def run(
        self, tokens: np.ndarray, positions: np.ndarray, owners: np.ndarray, wanted: np.ndarray
    ) -> np.ndarray:
        """Returns the logits of the `wanted` tokens, which are valid until the next pass."""
        count = self._batch.n_tokens = tokens.size
        targets = (self._arrays["token"], self._arrays["pos"], self._owners, self._arrays["logits"])
        for target, values in zip(targets, (tokens, positions, owners, wanted), strict=True):
            target[:count].reshape(tokens.shape)[:] = values
        if self._llama.llama_decode(self._context, self._batch):
            raise failure("run it")
        shape = (np.count_nonzero(self._arrays["logits"][:count]), self._vocabulary)
        return (
            np.ctypeslib.as_array(self._llama.llama_get_logits(self._context), shape)
            if shape[0]
            else np.empty(shape)
        )


def _new_context(model: Any, shape: Shape) -> Any:
    import gguf

    settings = llama().llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = shape.sequences * shape.tokens, shape.sequences
    settings.n_batch, settings.op_offload = shape.tokens_at_once, False
    settings.kv_unified = False  # In one pool, attention would pass over every sequence, which is slower.
    settings.swa_full = False  # As in llama-bench and llama-server: a sliding window has a cache of its size.
    settings.n_threads = settings.n_threads_batch = shape.threads
    settings.type_k = settings.type_v = gguf.GGMLQuantizationType[shape.cache_type.upper()]
    if shape.flash_attention is not None:
        settings.flash_attn_type = int(shape.flash_attention)
    if not (context := llama().llama_init_from_model(model, settings)):
        raise failure("run it with these settings")
    return context
