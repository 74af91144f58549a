"""Whether flash attention is the faster here. That depends on the CPU, the heads and the context."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ovbench.engines.llama_cpp.context import Shape
from ovbench.engines.llama_cpp.generator import LlamaGenerator
from ovbench.engines.llama_cpp.server import LlamaServer
from ovbench.engines.looping import wall_clock
from ovbench.engines.serving.traffic import Ask

_PIECES = 4  # Of the prompt. The two ways take turns, so that drift hits both.
_SECONDS, _MOST_PROMPTS, _LEAST_TOKENS, _MOST_TOKENS = 1, 8, 8, 200
_MOST_SERVING_MS = 30_000


def flash_speedups(model: Any, shape: Shape, prompt: np.ndarray) -> dict[str, float]:
    """For each phase, the time without flash attention over the time with it."""
    both = [LlamaGenerator(model, replace(shape, flash_attention=flash)) for flash in (False, True)]
    pieces = np.array_split(prompt, min(_PIECES, prompt.shape[1]), axis=1)
    for generator in both:
        generator.prefill(prompt[:, :1])  # It faults the weights in.

    def over_a_prompt() -> float:
        for generator in both:
            generator.reset()
        times = [[wall_clock(functools.partial(trial.prefill, piece)) for trial in both] for piece in pieces]
        plain, flash = map(sum, zip(*times, strict=True))
        return plain / flash

    def over_a_token() -> float:
        for rewind in filter(None, rewinds):
            rewind()
        return wall_clock(both[0].decode) / wall_clock(both[1].decode)

    prefill = _median_of(over_a_prompt, 1, _MOST_PROMPTS)
    rewinds = [generator.rewinder() for generator in both]  # A state that cannot be trimmed goes on.
    return {"prefill": prefill, "decode": _median_of(over_a_token, _LEAST_TOKENS, _MOST_TOKENS)}


def serving_speedup(model: Any, shape: Shape, batched_tokens: int, ask: Ask) -> dict[str, float]:
    """The same, for one request in each slot. Both make the same passes, by turns."""
    shapes = (replace(shape, flash_attention=flash) for flash in (False, True))
    plain, flash = both = [
        LlamaServer(model, tried, batched_tokens, prefix_caching=False) for tried in shapes
    ]
    for server in both:
        server.add(0, Ask(ask.prompt[:1], 1))
        server.step()  # It faults the weights in.
        for request in range(shape.sequences):
            server.add(request, ask)
    ended, plain_ms, flash_ms = 0, 0.0, 0.0
    while ended < shape.sequences and plain_ms < _MOST_SERVING_MS:
        started = time.perf_counter()
        ended += sum(event.has_ended for event in plain.step())
        plain_ms += 1000 * (time.perf_counter() - started)
        flash_ms += wall_clock(flash.step)
    return {"serve": plain_ms / flash_ms}


def is_flash_faster(speedups: Mapping[str, float]) -> bool:
    """A deployment has one setting for both phases, so they count alike."""
    return math.prod(speedups.values()) >= 1


def _median_of(ratio: Callable[[], float], least: int, most: int) -> float:
    ratios: list[float] = []
    deadline = time.monotonic() + _SECONDS
    while len(ratios) < least or (len(ratios) < most and time.monotonic() < deadline):
        ratios.append(ratio())
    return statistics.median(ratios)
