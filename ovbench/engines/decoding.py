"""A model behind its cache, as it is scored: in pieces, and without running a shared beginning again."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from ovbench.models.attention import rope_switch
from ovbench.text.openings import shared_length

PIECE_TOKENS = 512  # So the logits of a long sequence never stand in memory together.


class Decoder(Protocol):
    """One sequence in an engine's cache."""

    precision: str  # The one that runs.
    takes_pieces: bool  # A recurrent state goes on by one token only.

    def rewind(self, kept: int, length: int) -> int:
        """Prepares for `length` tokens, of which the first `kept` are cached. Returns how many could stay."""

    def feed(self, tokens: np.ndarray, wanted: int) -> np.ndarray:
        """The logits of the last `wanted` of these further tokens. They are valid until the next call."""


class CachedModel:
    def __init__(self, decoder: Decoder, config: Mapping[str, Any]) -> None:
        self.precision, self._decoder = decoder.precision, decoder
        self._switch = rope_switch(dict(config))
        self._cached = np.empty(0, np.int64)

    def logits(self, tokens: np.ndarray, first: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """Those from position `first` on, in pieces. Each comes with its own first position."""
        done = self._decoder.rewind(min(first, self._reusable(tokens)), len(tokens))
        while done < len(tokens):
            end = min(len(tokens), max(done + PIECE_TOKENS, self._least_end(tokens)))
            wanted = end - max(done, first)
            logits = self._decoder.feed(tokens[done:end], max(1, wanted))
            self._cached, done = tokens[:end], end
            if wanted > 0:
                yield end - wanted, logits

    def last_logits(self, tokens: np.ndarray) -> np.ndarray:
        ((_, logits),) = self.logits(tokens, len(tokens) - 1)
        return logits[0]

    def greedy(self, prompt: np.ndarray, most: int, ends: Collection[int] = ()) -> list[int]:
        """The new tokens, with the one that ends them."""
        answer: list[int] = []
        while len(answer) < most and not (answer and answer[-1] in ends):
            answer.append(int(self.last_logits(np.array([*prompt, *answer])).argmax()))
        return answer

    def _reusable(self, tokens: np.ndarray) -> int:
        switch, shared = self._switch, shared_length(self._cached, tokens)
        if switch and max(len(self._cached), len(tokens)) > switch >= shared:
            return 0  # With long rope, a long sequence has other keys at all its positions.
        return shared

    def _least_end(self, tokens: np.ndarray) -> int:
        """Of a pass."""
        if not self._decoder.takes_pieces:
            return len(tokens)
        return self._switch + 1 if self._switch and len(tokens) > self._switch else 0
