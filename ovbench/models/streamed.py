"""The source in f32, which never has to fit in memory: a block's matrices are read when it runs."""

import copy
import functools
import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, GenerationConfig

from ovbench.models.activations import input_of
from ovbench.models.attention import alibi_slopes, rope_switch, sliding_window
from ovbench.models.meta_model import MetaModel, open_weights
from ovbench.models.sizes import Sizes
from ovbench.models.slots import Block, tapped
from ovbench.models.source import Source
from ovbench.system.errors import OvbenchError
from ovbench.system.machine import available_memory

_TRANSFORMERS_CACHE = ("cache", "past_key_values")
_BATCH_TOKENS = 2048
_CACHE_BYTES = 3e9  # Of the answers that are generated together.

Groups = Sequence[tuple[int, Sequence[int]]]  # The length of a shared beginning, and the rows that have it.


def cache_argument(model: Any) -> str | None:
    """Its name differs between models and releases. None for a model that keeps no cache."""
    takes = inspect.signature(model.forward).parameters
    name = next((name for name in (*_TRANSFORMERS_CACHE, "cache_params", "state") if name in takes), None)
    if name is None and "use_cache" in takes:
        raise OvbenchError(f"ovbench does not know how {type(model).__name__} takes its cache.")
    return name


def has_plain_cache(model: Any) -> bool:
    """Only keys and values, in the form that transformers can cut and continue."""
    config = model.config
    kinds = set(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())
    is_built_in = type(model).__module__.startswith("transformers.")
    takes_keys = not set(_TRANSFORMERS_CACHE).isdisjoint(inspect.signature(model.forward).parameters)
    return is_built_in and takes_keys and kinds <= {"full_attention", "sliding_attention"}


class StreamedModel:
    _are_blocks_idle = False

    def __init__(self, source: Source, trust_remote_code: bool, *, keeps_blocks: bool) -> None:
        """With `keeps_blocks`, as many stay as half of the memory holds, for work of many short passes."""
        torch.set_grad_enabled(False)
        self.model = model = MetaModel(source, trust_remote_code)
        model.attach(open_weights(model))
        model.move_to(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        model.fill([model.embedding, model.head])
        free = torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else available_memory()
        self.module, room = model.module, keeps_blocks * free / 2
        for block in model.blocks:
            if (room := room - 4 * block.size) >= 0:
                model.fill(block.slots)
            else:
                block.module.register_forward_pre_hook(functools.partial(self._enter, block))
                block.module.register_forward_hook(functools.partial(self._leave, block))
        self._switch = rope_switch(source.config)
        self._shares_openings = has_plain_cache(self.module) and not self._switch

    def head_inputs(
        self, rows: Sequence[np.ndarray], groups: Groups
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each row: its index, the first position that is given, and the head's inputs from there."""
        for shared, members in groups:
            shared *= self._shares_openings
            cache = self._opening(rows[members[0]][:shared])
            if cache:  # It stays as it is, so no further token takes memory in every block.
                cache.update = functools.partial(_after_opening, cache)
            for batch in self._batches(rows, members, shared, _BATCH_TOKENS):
                tokens = self._padded([rows[index][shared:] for index in batch], "right")
                run = functools.partial(self.module, tokens, past_key_values=cache, use_cache=bool(cache))
                for index, inputs in zip(batch, input_of(self.model.head, run), strict=True):
                    yield index, shared, inputs[: len(rows[index]) - shared].cpu().numpy()

    def logits_of(self, head_input: np.ndarray) -> np.ndarray:
        """With all that the architecture does after its head."""
        given = torch.tensor(head_input[None], device=self.model.device)
        self._are_blocks_idle = True
        with tapped({self.model.head: lambda _: given}):
            logits = self.module(
                self._padded([np.zeros(len(head_input), np.int64)], "right"), use_cache=False
            ).logits
        self._are_blocks_idle = False
        return logits[0].cpu().numpy()

    def answers(
        self, prompts: Sequence[np.ndarray], groups: Groups, most: Sequence[int], ends: Collection[int]
    ) -> Iterator[tuple[int, list[int]]]:
        """Greedy, with the token that ends each. Several go together, as a token's time is in the weights."""
        config, sizes = self.model.source.config, Sizes.of(self.model.source.config)
        self.module.generation_config = GenerationConfig(eos_token_id=list(ends) or None, pad_token_id=0)
        # The padding lies between the opening and the rest, where it would count as distance.
        allows_gap = self._shares_openings and not (sliding_window(config) or alibi_slopes(config))
        room = 0 if self._switch or not sizes else int(_CACHE_BYTES / (4 * sizes.cached_values))
        for shared, members in groups:
            shared *= allows_gap
            opening = self._opening(prompts[members[0]][:shared])
            # Those that the model's limit cuts short go apart.
            alike = ([at for at in members if most[at] == count] for count in {most[at] for at in members})
            for batch in (
                batch for part in alike for batch in self._batches(prompts, part, -most[part[0]], room)
            ):
                # One is added to the tokens, to tell them from the padding.
                rests = self._padded([prompts[index][shared:] + 1 for index in batch], "left")
                tokens = torch.cat(
                    [self._padded([prompts[at][:shared] + 1 for at in batch], "left"), rests], 1
                )
                if cache := copy.deepcopy(opening):
                    cache.batch_repeat_interleave(len(batch))
                found = self.module.generate(
                    (tokens - 1).clamp(min=0),
                    max_new_tokens=most[batch[0]],
                    attention_mask=(tokens > 0).long(),
                    past_key_values=cache,
                )
                for index, answer in zip(batch, found[:, tokens.shape[1] :].tolist(), strict=True):
                    end = next((at + 1 for at, token in enumerate(answer) if token in ends), len(answer))
                    yield index, answer[:end]

    def _opening(self, tokens: np.ndarray) -> DynamicCache | None:
        if not len(tokens):
            return None
        cache, given = DynamicCache(), self._padded([tokens], "right")
        input_of(self.model.head, lambda: self.module(given, past_key_values=cache, use_cache=True))
        return cache

    def _batches(
        self, rows: Sequence[np.ndarray], members: Sequence[int], skipped: int, most: int
    ) -> Iterator[list[int]]:
        """Of similar lengths, and with long rope, on one side of its switch."""
        batch: list[int] = []
        for index in sorted(members, key=lambda index: len(rows[index])):
            length = len(rows[index])
            crosses = batch and len(rows[batch[0]]) <= (self._switch or 0) < length
            if batch and (crosses or (len(batch) + 1) * (length - skipped) > most):
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def _padded(self, rows: Sequence[np.ndarray], side: str) -> torch.Tensor:
        return pad_sequence(list(map(torch.tensor, rows)), True, 0, side).to(self.model.device)

    def _enter(self, block: Block, *_: object) -> None:
        self.model.fill([] if self._are_blocks_idle else block.slots)

    def _leave(self, block: Block, *_: object) -> None:
        self.model.empty(block.slots)


def _after_opening(
    cache: DynamicCache, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: object, **__: object
) -> tuple[torch.Tensor, ...]:
    pairs = ((cache.layers[layer].keys, keys), (cache.layers[layer].values, values))
    return tuple(torch.cat([old.expand(len(new), -1, -1, -1), new], dim=-2) for old, new in pairs)
