"""A PyTorch model without its large matrices, which are read into it a block at a time."""

import contextlib
import fnmatch
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from ovbench.errors import InputError
from ovbench.models.architecture import instantiate
from ovbench.sources.quantized.checkpoint import QuantizedCheckpoint
from ovbench.sources.source import Source, copy_model_files
from ovbench.sources.synthetic import SyntheticWeights

FIRST_MARKER = 70_001

Weights = QuantizedCheckpoint | SyntheticWeights
Tap = Callable[[torch.Tensor], torch.Tensor | None]


class Slot(nn.Module):
    """Where a linear layer was. Filled, it is that layer. Empty, it is a cheap stand-in of the same
    shapes, whose marker value finds it again in an exported graph."""

    def __init__(
        self, name: str, inputs: int, outputs: int, marker: int, *, biased: bool, transposed: bool
    ) -> None:
        super().__init__()
        self.name = name
        self.inputs = inputs
        self.outputs = outputs
        self.marker = marker
        self.biased = biased
        self.transposed = transposed  # GPT-2 stores inputs by outputs.
        self.stored_as = name
        self.weight = nn.Parameter(torch.full((1, inputs), 1 / inputs))
        self.spread = nn.Parameter(torch.full((outputs, 1), float(marker)))
        self.values: torch.Tensor | None = None
        self.offsets: torch.Tensor | None = None
        self.tap: Tap | None = None  # Sees the input, and may return another.

    @property
    def size(self) -> int:
        return self.inputs * self.outputs

    @property
    def matrix(self) -> torch.Tensor:
        """Outputs by inputs."""
        if self.values is None:
            # The tracer reads every property, and forgives only this error.
            raise AttributeError(f"{self.name} is empty")
        return self.values

    def is_named(self, pattern: str) -> bool:
        return fnmatch.fnmatchcase(self.name, pattern) or fnmatch.fnmatchcase(self.name, f"*.{pattern}")

    def bias_array(self) -> np.ndarray | None:
        return None if self.offsets is None else self.offsets.cpu().numpy()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.tap and (replaced := self.tap(x)) is not None:
            x = replaced
        if self.values is not None:
            return functional.linear(x, self.values, self.offsets)
        # The sine keeps OpenVINO from folding a following scale or bias into the stand-in.
        return functional.linear(functional.linear(x, self.weight), self.spread).sin()


class EmbeddingSlot(Slot):
    """The token table. Its matrix is vocabulary by width, like the head's."""

    def __init__(self, name: str, width: int, vocabulary: int, marker: int) -> None:
        super().__init__(name, width, vocabulary, marker, biased=False, transposed=False)
        self.weight = nn.Parameter(torch.linspace(0, 1, vocabulary)[:, None])
        self.spread = nn.Parameter(torch.full((width, 1), float(marker)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.values is not None:
            return functional.embedding(x, self.values)
        return functional.linear(functional.embedding(x, self.weight), self.spread).sin()


Group = tuple[Slot, ...]  # Linear layers that read the same tensor.


@dataclass(frozen=True)
class Block:
    module: nn.Module
    groups: tuple[Group, ...]

    @property
    def slots(self) -> list[Slot]:
        return [slot for group in self.groups for slot in group]

    @property
    def size(self) -> int:
        return sum(slot.size for slot in self.slots)


class HollowModel:
    def __init__(self, source: Source, trust_remote_code: bool) -> None:
        self.source = source
        self.module = instantiate(source.folder, source.config, source.reference, trust_remote_code)
        head, embedding = self.module.get_output_embeddings(), self.module.get_input_embeddings()
        if type(embedding) is not nn.Embedding or type(head) is not nn.Linear:
            raise self._unsupported("its embedding or head is not a plain matrix")
        self.ties_head = bool(getattr(self.module.config, "tie_word_embeddings", False))
        slots = self._hollow_out(embedding)
        self.embedding, self.head = slots[embedding], slots[head]
        self.slots = list(slots.values())
        self.blocks = self._find_blocks()
        self.device = torch.device("cpu")
        self.replacements: dict[str, Callable[[], torch.Tensor]] = {}  # Of the checkpoint's matrices.
        self._checkpoint: Weights | None = None

    @property
    def block_slots(self) -> list[Slot]:
        return [slot for block in self.blocks for slot in block.slots]

    @property
    def parameters(self) -> int:
        return sum(slot.size for slot in self.slots) - (self.head.size if self.ties_head else 0)

    def attach(self, checkpoint: Weights) -> None:
        """Check the checkpoint against the architecture, and read what is small: norms and the like."""
        self._checkpoint = checkpoint
        if self.ties_head:
            self._tie_head(checkpoint)
        for slot in self.slots:
            checkpoint.require_matrix(slot.stored_as, slot.outputs, slot.inputs, slot.transposed)
            if slot.biased:
                checkpoint.require(f"{slot.name}.bias", (slot.outputs,))
            else:
                checkpoint.require_no_bias(slot.name)
        buffers = dict(self.module.named_buffers())
        for name, tensor in self.module.state_dict().items():
            in_slot = isinstance(self.module.get_submodule(name.rpartition(".")[0]), Slot)
            if not in_slot and (name not in buffers or checkpoint.has(name)):
                checkpoint.require(name, tuple(tensor.shape))
                tensor.copy_(checkpoint.read(name))

    @property
    def weights(self) -> Weights:
        assert self._checkpoint is not None
        return self._checkpoint

    @property
    def is_quantized(self) -> bool:
        weights = self.weights
        return isinstance(weights, QuantizedCheckpoint) and any(
            layer.bits for layer in weights.layers.values()
        )

    def move_to(self, device: torch.device) -> None:
        self.device = device
        self.module.to(device)

    def write_description(self, folder: Path) -> None:
        """The config and the tokenizer, for a variant."""
        if self.source.folder:
            copy_model_files(self.source.folder, folder)
        if self.source.layers or self.source.quantization_config or not self.source.folder:
            self.module.config.architectures = [type(self.module).__name__]
            self.module.config.to_json_file(folder / "config.json")

    @contextlib.contextmanager
    def filled(self, slots: Sequence[Slot]) -> Iterator[None]:
        try:
            for slot in slots:
                slot.values = self._read_matrix(slot).to(self.device)
                if slot.biased:
                    slot.offsets = self.weights.read(f"{slot.name}.bias").to(self.device)
            yield
        finally:
            for slot in slots:
                slot.values = slot.offsets = None

    def _read_matrix(self, slot: Slot) -> torch.Tensor:
        if slot.name in self.replacements:
            return self.replacements[slot.name]()
        return self.weights.read_matrix(slot.stored_as, slot.transposed)

    def _tie_head(self, checkpoint: Weights) -> None:
        stored = [slot.name for slot in (self.embedding, self.head) if checkpoint.has(f"{slot.name}.weight")]
        # transformers keeps two different matrices apart, whatever the config says.
        if len(stored) == 2 and not torch.equal(*(checkpoint.read_matrix(name, False) for name in stored)):
            self.ties_head = False
        else:
            self.embedding.stored_as = self.head.stored_as = stored[0] if stored else self.embedding.name

    def _hollow_out(self, embedding: nn.Embedding) -> dict[nn.Module, Slot]:
        slots: dict[nn.Module, Slot] = {}
        for name, layer in list(self.module.named_modules()):
            marker = FIRST_MARKER + len(slots)
            if layer is embedding:
                slots[layer] = EmbeddingSlot(name, embedding.embedding_dim, embedding.num_embeddings, marker)
            elif type(layer) in (nn.Linear, Conv1D):
                transposed = isinstance(layer, Conv1D)
                outputs, inputs = layer.weight.t().shape if transposed else layer.weight.shape
                slots[layer] = Slot(
                    name, inputs, outputs, marker, biased=layer.bias is not None, transposed=transposed
                )
            else:
                continue
            self.module.set_submodule(name, slots[layer])
        return slots

    def _find_blocks(self) -> list[Block]:
        inner = set(self.slots) - {self.embedding, self.head}
        stacks = (stack for stack in self.module.modules() if isinstance(stack, nn.ModuleList))
        stack = next((stack for stack in stacks if inner <= set(stack.modules())), None)
        if stack is None or not inner:
            raise self._unsupported("its linear layers are not all in one stack of blocks")
        for layer in stack.modules():
            if not isinstance(layer, Slot) and any(
                weight.ndim > 1 for weight in layer.parameters(recurse=False)
            ):
                raise self._unsupported(
                    f"its blocks hold matrices outside plain linear layers ({type(layer).__name__})"
                )
        groups = self._trace_groups(inner)
        return [
            Block(block, tuple(group for group in groups if group[0] in set(block.modules())))
            for block in stack
        ]

    def _trace_groups(self, slots: set[Slot]) -> list[Group]:
        calls: list[tuple[torch.Tensor, Slot]] = []

        def recorder(slot: Slot) -> Tap:
            return lambda x: calls.append((x, slot))

        with tapped({slot: recorder(slot) for slot in slots}), torch.no_grad():
            self.module(torch.zeros((1, 2), dtype=torch.long), use_cache=False)
        if len(calls) != len(slots) or {slot for _, slot in calls} != slots:
            raise self._unsupported("it does not run each linear layer exactly once")
        readers: dict[int, list[Slot]] = {}
        for tensor, slot in calls:
            readers.setdefault(id(tensor), []).append(slot)
        return [tuple(group) for group in readers.values()]

    def _unsupported(self, cause: str) -> InputError:
        return InputError(
            f"ovbench cannot compress {self.source.reference} ({self.source.config['model_type']}): {cause}. "
            "Export it with optimum-cli, and give that folder to `ovbench run`."
        )


def open_weights(model: HollowModel) -> Weights:
    if model.source.synthetic:
        return SyntheticWeights()
    settings = model.source.declared_quantization()
    model.source.fetch_weights()
    return QuantizedCheckpoint(model.source.checkpoint, settings, model.module.base_model_prefix)


@contextlib.contextmanager
def tapped(taps: dict[Slot, Tap]) -> Iterator[None]:
    try:
        for slot, tap in taps.items():
            slot.tap = tap
        yield
    finally:
        for slot in taps:
            slot.tap = None


def sum_over_inputs(
    slots: Sequence[Slot], statistic: Callable[[torch.Tensor], torch.Tensor], run: Callable[[], object]
) -> dict[Slot, torch.Tensor]:
    """A statistic of the tokens that each layer is given during `run`."""
    sums: dict[Slot, torch.Tensor] = {}

    def accumulate(slot: Slot, x: torch.Tensor) -> None:
        term = statistic(x.flatten(0, -2))
        sums[slot] = sums[slot].add_(term) if slot in sums else term

    with tapped({slot: functools.partial(accumulate, slot) for slot in slots}):
        run()
    return sums
