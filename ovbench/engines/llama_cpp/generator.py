"""Generation in llama.cpp, on token ids."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovbench.engines.looping import Work
from ovbench.runtime.llama.library import failure, llama, vocabulary_size

_TOKENS_AT_ONCE = 2048  # As in llama.cpp's own programs.


@dataclass(frozen=True)
class Shape:
    sequences: int
    tokens: int  # Of each.
    threads: int
    cache_type: str = "f16"
    flash_attention: bool | None = None  # None leaves it to llama.cpp.


class LlamaGenerator:
    logits: np.ndarray  # Of the last call, and valid until the next.

    def __init__(self, model: Any, shape: Shape) -> None:
        self._llama, self._sequences, self._vocabulary = llama(), shape.sequences, vocabulary_size(model)
        self._context = _new_context(model, shape)
        self._memory, self._cached = self._llama.llama_get_memory(self._context), 0
        self.longest: list[np.ndarray] = []
        # The batch points into these arrays, so that no Python loop over tokens is timed.
        self._tokens, self._positions, self._owners = (np.zeros(_TOKENS_AT_ONCE, np.int32) for _ in range(3))
        self._wanted, self._ones = np.zeros(_TOKENS_AT_ONCE, np.int8), np.ones(_TOKENS_AT_ONCE, np.int32)
        self._owner_lists = self._owners.ctypes.data + 4 * np.arange(_TOKENS_AT_ONCE, dtype=np.intp)
        self._batch = self._llama.llama_batch()
        arrays: tuple[np.ndarray, ...] = (
            self._tokens,
            self._positions,
            self._wanted,
            self._ones,
            self._owner_lists,
        )
        for name, array in zip(("token", "pos", "logits", "n_seq_id", "seq_id"), arrays, strict=True):
            setattr(self._batch, name, ctypes.cast(array.ctypes.data, type(getattr(self._batch, name))))

    def reset(self) -> None:
        self._llama.llama_memory_clear(self._memory, False)
        self._cached = 0

    def prefill(self, prompt: np.ndarray) -> None:
        for piece in self._pieces(prompt):
            self._run(piece, wanted=1)
        self._chosen = [self.logits.argmax(axis=-1)]

    def decode(self) -> None:
        self._run(self._chosen[-1], wanted=1)
        self._chosen.append(self.logits.argmax(axis=-1))
        if len(self._chosen) > len(self.longest):
            self.longest = self._chosen

    def rewinder(self) -> Work:
        length, first = self._cached, self._chosen[0]

        def rewind() -> None:
            if not self._llama.llama_memory_seq_rm(self._memory, -1, length, -1):
                raise failure(
                    "trim this model's state, so it takes --schedule rounds and --workload generate"
                )
            self._cached, self._chosen = length, [first]

        return rewind

    def every_logit(self, tokens: np.ndarray) -> np.ndarray:
        self.reset()
        return np.concatenate(
            [self._run(piece, piece.shape[1]).copy() for piece in self._pieces(tokens)], axis=1
        )

    def _pieces(self, tokens: np.ndarray) -> list[np.ndarray]:
        length = _TOKENS_AT_ONCE // self._sequences
        return [tokens[:, start : start + length] for start in range(0, tokens.shape[1], length)]

    def _run(self, tokens: np.ndarray, wanted: int) -> np.ndarray:
        """With logits for the last `wanted` tokens of each sequence."""
        sequences, length = tokens.shape
        given, positions, owners, outputs = (
            array[: tokens.size].reshape(tokens.shape)
            for array in (self._tokens, self._positions, self._owners, self._wanted)
        )
        given[:], owners[:] = tokens, np.arange(sequences)[:, None]
        positions[:] = np.arange(self._cached, self._cached + length)
        outputs[:, :-wanted], outputs[:, -wanted:] = 0, 1
        self._batch.n_tokens = tokens.size
        if self._llama.llama_decode(self._context, self._batch):
            raise failure("run it")
        self._cached += length
        found = self._llama.llama_get_logits(self._context)
        self.logits = np.ctypeslib.as_array(found, (sequences, wanted, self._vocabulary))
        return self.logits


def _new_context(model: Any, shape: Shape) -> Any:
    import gguf

    settings = llama().llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = shape.sequences * shape.tokens, shape.sequences
    settings.n_batch, settings.op_offload = _TOKENS_AT_ONCE, False
    settings.swa_full = False  # As in llama-bench and llama-server: a sliding window has a cache of its size.
    settings.n_threads = settings.n_threads_batch = shape.threads
    settings.type_k = settings.type_v = gguf.GGMLQuantizationType[shape.cache_type.upper()]
    if shape.flash_attention is not None:
        settings.flash_attn_type = int(shape.flash_attention)
    if not (context := llama().llama_init_from_model(model, settings)):
        raise failure("run it with these settings")
    return context
