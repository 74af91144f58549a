"""Continuous batching in llama.cpp, scheduled as llama-server does it: each request has a slot."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ovbench.engines.llama_cpp.context import Context, Shape
from ovbench.engines.serving.traffic import Ask, Event
from ovbench.text.openings import shared_length


@dataclass(eq=False)
class _Slot:
    number: int
    tokens: list[int] = field(default_factory=list)  # Its prompt, and its answer so far.
    cached: int = 0
    prompt_tokens: int = 0
    request: int = -1
    left: int = 0  # Of its answer. A free slot has none.
    is_decoding: bool = False


class LlamaServer:
    def __init__(
        self,
        model: Any,
        shape: Shape,
        batched_tokens: int,
        ends: Collection[int] = (),
        *,
        prefix_caching: bool,
    ) -> None:
        self._context, self._batched_tokens = Context(model, shape), batched_tokens
        self._ends = ends
        self._reuses = prefix_caching and self._context.can_trim
        self._slots = [_Slot(number) for number in range(shape.sequences)]
        self._waiting: deque[tuple[int, Ask]] = deque()

    def add(self, request: int, ask: Ask) -> None:
        self._waiting.append((request, ask))

    def step(self) -> list[Event]:
        """Each answer gets a token, and prompts fill the rest of the pass, the oldest first."""
        while self._waiting and (free := [slot for slot in self._slots if not slot.left]):
            self._begin(*self._waiting.popleft(), free)
        room, counts = self._batched_tokens, {}
        busy = (slot for slot in self._slots if slot.left)
        for slot in sorted(busy, key=lambda slot: (not slot.is_decoding, slot.request)):
            counts[slot] = min(room, len(slot.tokens) - slot.cached)
            room -= counts[slot]
        # llama.cpp runs sequences together only where their numbers follow each other.
        running = [slot for slot in self._slots if counts.get(slot)]
        entries = [
            (slot.tokens[position], position, slot.number, position == len(slot.tokens) - 1)
            for slot in running
            for position in range(slot.cached, slot.cached + counts[slot])
        ]
        chosen = iter(self._context.run(*np.array(entries).T).argmax(axis=1).tolist())
        events = []
        for slot in running:
            slot.cached += counts[slot]
            if slot.cached == len(slot.tokens):
                slot.tokens.append(next(chosen))
                slot.left, slot.is_decoding = 0 if slot.tokens[-1] in self._ends else slot.left - 1, True
                events.append(Event(slot.request, slot.tokens[-1:], not slot.left))
        return events

    def cancel_all(self) -> None:
        self._waiting.clear()
        for slot in self._slots:
            slot.left = 0

    def _begin(self, request: int, ask: Ask, free: list[_Slot]) -> None:
        """In the slot of its last turn, or else in the oldest one, with a copy of what any slot has of it.

        llama-server gets the same from the prompts that it keeps in memory.
        """
        prompt = list(ask.prompt)
        known = {
            slot: shared_length(np.array(slot.tokens[: slot.cached]), np.array(prompt[:-1]))
            for slot in (self._slots if self._reuses else ())
        }
        best = max(known, key=lambda slot: (known[slot], -slot.cached), default=None)
        kept = known[best] if best else 0
        if best and best in free and kept >= best.prompt_tokens > 0:
            slot = best
        else:
            slot = min(free, key=lambda slot: slot.request if self._reuses else slot.number)
            if best and kept > known[slot]:
                self._context.copy(best.number, slot.number)
        self._context.trim(kept, slot.number)
        slot.tokens, slot.prompt_tokens, slot.cached, slot.is_decoding = prompt, len(prompt), kept, False
        slot.request, slot.left = request, ask.new_tokens
