"""Generation in llama.cpp, on token ids."""

from typing import Any

import numpy as np

from ovbench.engines.llama_cpp.context import Context, Shape
from ovbench.engines.looping import Work


class LlamaGenerator:
    logits: np.ndarray  # Of the last call, and valid until the next.

    def __init__(self, model: Any, shape: Shape) -> None:
        self._context, self._piece, self._cached = (
            Context(model, shape),
            shape.tokens_at_once // shape.sequences,
            0,
        )

    def reset(self) -> None:
        self._context.clear()
        self._cached = 0

    def prefill(self, prompt: np.ndarray) -> None:
        for piece in self._pieces(prompt):
            self._run(piece)
        self._chosen = [self.logits.argmax(axis=-1)]

    def decode(self) -> None:
        self._run(self._chosen[-1])
        self._chosen.append(self.logits.argmax(axis=-1))

    def rewinder(self) -> Work | None:
        length, first = self._cached, self._chosen[0]

        def rewind() -> None:
            self._context.trim(length)
            self._cached, self._chosen = length, [first]

        return rewind if self._context.can_trim else None

    def generated(self) -> list[list[int]]:
        return np.concatenate(self._chosen, axis=1).tolist()

    def _pieces(self, tokens: np.ndarray) -> list[np.ndarray]:
        return [tokens[:, start : start + self._piece] for start in range(0, tokens.shape[1], self._piece)]

    def _run(self, tokens: np.ndarray) -> None:
        """With logits for the last token of each sequence."""
        owners, steps = np.arange(len(tokens))[:, None], np.arange(tokens.shape[1])
        logits = self._context.run(tokens, self._cached + steps, owners, steps == len(steps) - 1)
        self._cached += len(steps)
        self.logits = logits.reshape(len(tokens), 1, -1)
