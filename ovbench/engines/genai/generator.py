"""Generation in GenAI's pipeline, for one user or a batch of them."""

import itertools

import numpy as np

from ovbench.engines.genai.pipeline import Pipeline
from ovbench.engines.looping import Work
from ovbench.engines.serving.traffic import Ask
from ovbench.system.errors import OvbenchError


class GenAiGenerator:
    def __init__(self, pipeline: Pipeline, new_tokens: int, *, has_prefix_cache: bool) -> None:
        self._pipeline, self._new_tokens, self._has_prefix_cache = pipeline, new_tokens, has_prefix_cache
        self._numbers = itertools.count()

    def reset(self) -> None:
        self._pipeline.cancel_all()

    def prefill(self, prompt: np.ndarray) -> None:
        self._prompt, self._count = prompt, 0
        self._answers: dict[int, list[int]] = {next(self._numbers): [] for _ in prompt}
        for request, tokens in zip(self._answers, prompt, strict=True):
            self._pipeline.add(request, Ask(tokens, self._new_tokens))
        self.decode()

    def decode(self) -> None:
        self._count += 1
        while min(map(len, self._answers.values())) < self._count:
            for event in self._pipeline.step():
                if event.failure:
                    raise OvbenchError(event.failure)
                self._answers[event.request] += event.tokens

    def rewinder(self) -> Work | None:
        def ask_again() -> None:
            self.reset()
            self.prefill(self._prompt)

        return ask_again if self._has_prefix_cache else None

    def generated(self) -> list[list[int]]:
        return list(self._answers.values())
