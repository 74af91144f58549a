"""Greedy generation in PyTorch, and the search for the fastest method that gives the right logits."""

import copy
import functools
import inspect
import statistics
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, StaticCache, StaticLayer

from ovbench.engines.looping import WARM_STEPS, Work
from ovbench.models.streamed import cache_argument, has_plain_cache
from ovbench.system.errors import OvbenchError, summarize

_TRIAL_STEPS = 8
_MOST_LOGIT_ERROR = 0.05


class TorchGenerator:
    """`dynamic` grows its cache, `static` allocates it once, and `compiled` also runs each token through
    torch.compile, which on a GPU replays it as a CUDA graph."""

    def __init__(self, model: Any, attention: str, mode: str, capacity: int) -> None:
        if attention.startswith("flash") and not find_spec(
            "flash_attn"
        ):  # transformers would fetch code instead.
            raise OvbenchError("flash-attn is not installed")
        if model.config._attn_implementation != attention:
            model.set_attn_implementation(attention)
        if model.config._attn_implementation != attention:
            raise OvbenchError("this model or installation does not offer it")
        self._model = model
        self._static = None if mode == "dynamic" else StaticCache(config=model.config, max_cache_len=capacity)
        if self._static is not None and mode == "compiled":
            # A sliding layer counts in Python, so each token would record a graph. The mask slides anyway.
            self._static.layers = [
                StaticLayer(max_cache_len=capacity) if getattr(layer, "is_sliding", False) else layer
                for layer in self._static.layers
            ]
        takes = inspect.signature(model.forward).parameters
        self._cache_name, self._is_plain = cache_argument(model), has_plain_cache(model)
        # Where the first layer keeps no keys, a model cannot count its positions from the cache.
        self._needs_positions = "position_ids" in takes and not self._is_plain
        self._last_only = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
        self._compiled = torch.compile(self._forward, mode="reduce-overhead") if mode == "compiled" else None
        self.cache: Any = None
        self.tokens: list[torch.Tensor] = []

    def generated(self) -> list[list[int]]:
        return torch.cat(self.tokens, dim=1).tolist()

    def reset(self) -> None:
        if self._static is not None:
            self._static.reset()
        self.cache, self.tokens = self._static, []
        if self._needs_positions and self.cache is None and self._model._supports_default_dynamic_cache():
            self.cache = DynamicCache(config=self._model.config)

    def prefill(self, prompt: np.ndarray) -> None:
        self._prompt = torch.from_numpy(prompt).to(self._model.device)
        self._choose(self._forward(self._prompt, self._positions(0, prompt.shape[1])))

    def decode(self) -> None:
        if self._compiled:
            torch.compiler.cudagraph_mark_step_begin()
        tokens = self.tokens[-1] if self._cache_name else torch.cat([self._prompt, *self.tokens], dim=1)
        end = self._prompt.shape[1] + len(self.tokens)
        self._choose((self._compiled or self._forward)(tokens, self._positions(end - tokens.shape[1], end)))

    def rewinder(self) -> Work:
        """Brings the cache back to where it is now. Entries past that are masked or dropped."""
        tokens = list(self.tokens)
        if not self._is_plain:
            return functools.partial(self._restore, copy.deepcopy(self.cache), tokens)
        saved = [(layer, dict(vars(layer))) for layer in self.cache.layers]
        tensors = (value for _, state in saved for value in state.values() if isinstance(value, torch.Tensor))
        counters = [(tensor, tensor.clone()) for tensor in tensors if tensor.numel() == 1]

        def rewind() -> None:
            self.tokens = list(tokens)
            for layer, state in saved:
                vars(layer).update(state)
            for tensor, value in counters:
                tensor.copy_(value)

        return rewind

    def _restore(self, cache: Any, tokens: list[torch.Tensor]) -> None:
        self.cache, self.tokens = copy.deepcopy(cache), list(tokens)

    def _positions(self, start: int, end: int) -> dict[str, torch.Tensor]:
        if not self._needs_positions:
            return {}
        return {
            "position_ids": torch.arange(start, end, device=self._prompt.device).expand(len(self._prompt), -1)
        }

    def _forward(self, tokens: torch.Tensor, positions: dict[str, torch.Tensor]) -> torch.Tensor:
        cached = {self._cache_name: self.cache, "use_cache": True} if self._cache_name else {}
        output = self._model(tokens, **cached, **positions, **self._last_only)
        returned = getattr(output, self._cache_name or "", None)
        if returned is not None and returned is not self.cache:
            self.cache = returned
        return output.logits[:, -1]

    def _choose(self, logits: torch.Tensor) -> None:
        self.logits = logits
        self.tokens.append(logits.argmax(-1, keepdim=True))


def try_methods(
    model: Any,
    attentions: Sequence[str],
    modes: Sequence[str],
    prompt: np.ndarray,
    capacity: int,
    clock: Callable[[Work], float],
) -> dict[str, float | str]:
    """For each `attention/mode`, the milliseconds of a token, or why it cannot be used."""
    expected = _trial(
        TorchGenerator(model, model.config._attn_implementation, "dynamic", capacity), prompt, clock
    )[1]
    outcomes: dict[str, float | str] = {}

    def attempt(attention: str, mode: str) -> None:
        try:
            latency, logits = _trial(TorchGenerator(model, attention, mode, capacity), prompt, clock)
            is_right = (logits - expected).norm() <= _MOST_LOGIT_ERROR * expected.norm()
            outcomes[f"{attention}/{mode}"] = (
                latency if is_right else "its logits differ from the plain model's"
            )
        except Exception as error:
            outcomes[f"{attention}/{mode}"] = summarize(error)[:120]

    def static_latency(attention: str) -> float:
        outcome = outcomes.get(f"{attention}/static")
        return outcome if isinstance(outcome, float) else float("inf")

    for mode in modes:
        # Compiling takes minutes, so it stops at the first attention that works, starting with the fastest.
        for attention in sorted(attentions, key=static_latency):
            attempt(attention, mode)
            if mode == "compiled" and isinstance(outcomes[f"{attention}/{mode}"], float):
                break
    return outcomes


def _trial(
    generator: TorchGenerator, prompt: np.ndarray, clock: Callable[[Work], float]
) -> tuple[float, torch.Tensor]:
    """Feeds the prompt's last two tokens one by one, so that a cache that does not advance shows."""
    generator.reset()
    generator.prefill(prompt[:, : max(1, prompt.shape[1] - 2)])
    rewind, latencies = generator.rewinder(), []
    for _ in range((WARM_STEPS + _TRIAL_STEPS) // 2):
        rewind()
        for column in prompt[:, max(1, prompt.shape[1] - 2) :].T:
            generator.tokens[-1] = torch.tensor(column[:, None].tolist(), device=generator.logits.device)
            latencies.append(clock(generator.decode))
    return statistics.median(latencies[WARM_STEPS:]), generator.logits.float().clone()
