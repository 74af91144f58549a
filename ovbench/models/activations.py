"""Calibration text on its way through the model, one block at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ovbench.models.meta_model import MetaModel
from ovbench.models.slots import Block, Slot, tapped

_BATCH_TOKENS = 1024  # Fewer make slow products.


class _Reached(Exception):
    """Ends a forward pass that has got as far as is needed."""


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
        self.hidden = [hidden.to(model.device) for hidden in resumed]
        if not resumed:
            with model.filled([model.embedding]):
                self.hidden = [self._embed(batch) for batch in batches]

    def run(self, block: Block, hidden: torch.Tensor) -> torch.Tensor:
        args, kwargs = self._calls[block]
        output = block.module(hidden, *args, **kwargs)
        return output[0] if isinstance(output, tuple) else output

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
        with self._blocks_replaced_by(lambda hidden, *_, **__: _stop_with(hidden)):
            return self._run_until_stopped(tokens)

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
