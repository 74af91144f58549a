"""Calibration text on its way through the model, one block at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ovbench.models.meta_model import MetaModel
from ovbench.models.slots import Block, Slot, tapped

_BATCH_TOKENS = 1024  # Fewer make slow products.
_SHARED = "shared_kv_states"


class _Reached(Exception):
    """Ends a forward pass that has got as far as is needed."""


class _Beside(NamedTuple):
    """What Gemma 4's blocks get beside a window's hidden state. It travels as an attribute of that tensor."""

    arguments: dict[torch.nn.Module, tuple[Any, ...]]  # For each block: the rows of its own table.
    shared: dict[str, tuple[torch.Tensor, ...]]  # The keys and values that later blocks read again.


def can_resume_from(hidden: torch.Tensor) -> bool:
    return not vars(hidden).get("beside", _Beside({}, {})).shared


class Activations:
    """`hidden` holds each window as the last finished block left it, or `in_batches` several short ones."""

    def __init__(
        self,
        model: MetaModel,
        windows: torch.Tensor,
        resumed: Sequence[torch.Tensor] = (),
        *,
        in_batches: bool = False,
    ) -> None:
        self._model = model
        together = math.gcd(len(windows), max(1, _BATCH_TOKENS // windows.shape[1])) if in_batches else 1
        batches = windows.to(model.device).split(together)
        self._tokens = batches[0]
        self._calls: dict[Block, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        self._returns_tuple = False
        self._record_calls()
        self._has_more = bool(model.block_tables) or _SHARED in self._calls[model.blocks[0]][1]
        self.hidden = [hidden.to(model.device) for hidden in resumed]
        if not resumed or self._has_more:
            with model.filled([model.embedding]):
                embedded = [self._embed(batch) for batch in batches]
            self.hidden = self.hidden or embedded
            for hidden, first in zip(self.hidden, embedded, strict=True):
                vars(hidden).update(vars(first))

    def run(self, block: Block, hidden: torch.Tensor) -> torch.Tensor:
        args, kwargs = self._calls[block]
        beside = vars(hidden)["beside"] if self._has_more else None
        if beside:
            args, kwargs = beside.arguments[block.module], kwargs | {_SHARED: dict(beside.shared)}
        output = block.module(hidden, *args, **kwargs)
        output = output[0] if isinstance(output, tuple) else output
        if beside:
            shared = {kind: tuple(part.detach() for part in pair) for kind, pair in kwargs[_SHARED].items()}
            output.beside = beside._replace(shared=shared)
        return output

    def advance(self, block: Block) -> None:
        for index, hidden in enumerate(self.hidden):
            self.hidden[index] = self.run(block, hidden)

    def head_input(self, hidden: torch.Tensor) -> torch.Tensor:
        """What lies between the last block and the head, usually a norm."""
        return input_of(self._model.head, lambda: self.logits(hidden))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Of the last block's output. The head must be filled."""
        with self._blocks_giving(hidden):
            return self._model.module(self._tokens[:, : hidden.shape[1]], use_cache=False).logits

    def _blocks_giving(self, hidden: torch.Tensor) -> contextlib.AbstractContextManager[None]:
        output = (hidden, None) if self._returns_tuple else hidden
        return self._blocks_replaced_by(lambda *_, **__: output)

    def _record_calls(self) -> None:
        """Masks and positions are the same for all windows, but may differ between blocks."""
        blocks = {block.module: block for block in self._model.blocks}

        def record(
            module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
        ) -> None:
            self._calls[blocks[module]] = (args[1:], kwargs)
            self._returns_tuple = isinstance(output, tuple)

        with contextlib.ExitStack() as hooks, tapped({self._model.head: _stop_with}):
            for module in blocks:
                hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
            self._run_until_stopped(self._tokens)

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        beside = _Beside({}, {})

        def note(hidden: torch.Tensor, *args: Any, **_: Any) -> torch.Tensor:
            beside.arguments[self._model.blocks[len(beside.arguments)].module] = args
            is_done = not self._has_more or len(beside.arguments) == len(self._model.blocks)
            return _stop_with(hidden) if is_done else hidden

        with self._blocks_replaced_by(note):
            hidden = self._run_until_stopped(tokens)
        if self._has_more:
            vars(hidden)["beside"] = beside
        return hidden

    def _run_until_stopped(self, tokens: torch.Tensor) -> torch.Tensor:
        return _until_stopped(lambda: self._model.module(tokens, use_cache=False))

    @contextlib.contextmanager
    def _blocks_replaced_by(self, forward: Callable[..., Any]) -> Iterator[None]:
        try:
            for block in self._model.blocks:
                block.module.forward = forward
            yield
        finally:
            for block in self._model.blocks:
                del block.module.forward


def input_of(slot: Slot, forward: Callable[[], object]) -> torch.Tensor:
    """The pass ends there."""
    with tapped({slot: _stop_with}):
        return _until_stopped(forward)


def _until_stopped(forward: Callable[[], object]) -> torch.Tensor:
    try:
        forward()
    except _Reached as reached:
        return reached.args[0]
    raise AssertionError("the forward pass skipped a layer")


def _stop_with(tensor: torch.Tensor) -> torch.Tensor:
    raise _Reached(tensor)
