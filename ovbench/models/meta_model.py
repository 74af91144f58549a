"""A PyTorch model without its large matrices, which are read into it a block at a time."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ovbench.models.architecture import instantiate
from ovbench.models.block_sizes import CHOSEN_KEYS, first_of
from ovbench.models.lora import AdaptedCheckpoint
from ovbench.models.mixtures import Mixture, replace_experts
from ovbench.models.quantized.checkpoint import QuantizedCheckpoint
from ovbench.models.slots import FIRST_MARKER, Block, EmbeddingSlot, Group, SideBySide, Slot, Tap, tapped
from ovbench.models.source import Source
from ovbench.models.synthetic import SyntheticWeights
from ovbench.models.unused_tensors import require_harmless
from ovbench.system.errors import Cause, InputError
from ovbench.system.model_files import copy_description

_LINEAR_TYPES = ("Linear", "Conv1D", "FalconLinear")
_ROUTERS = ("Router", "Gating")

Weights = QuantizedCheckpoint | SyntheticWeights


class MetaModel:
    def __init__(self, source: Source, trust_remote_code: bool) -> None:
        self.source = source
        self.module = instantiate(source.folder, source.config, source.reference, trust_remote_code)
        head, embedding = self.module.get_output_embeddings(), self.module.get_input_embeddings()
        is_table = type(embedding) is nn.Embedding or type(embedding).__name__.endswith("ScaledWordEmbedding")
        if not is_table or type(head) is not nn.Linear:
            raise self.unsupported("its embedding or head is not a plain matrix")
        self.ties_head = bool(getattr(self.module.config, "tie_word_embeddings", False))
        self._stack = self._find_stack()
        markers = itertools.count(FIRST_MARKER)
        chosen = first_of(self.module.config.to_dict(), *CHOSEN_KEYS)
        self.mixtures = replace_experts(self.module, chosen, markers.__next__)
        slots = self._replace_with_stand_ins(embedding, head, markers)
        self.embedding, self.head = slots[embedding], slots[head]
        self.block_tables = self._replace_block_tables(markers)
        self.stand_ins = [*slots.values(), *self.mixtures, *self.block_tables]
        self.blocks = self._find_blocks()
        self.slots = [self.embedding, *self.block_tables, *self.block_slots, self.head]
        self.device = torch.device("cpu")
        self.replacements: dict[str, Callable[[], torch.Tensor]] = {}  # Of the checkpoint's matrices.
        self._checkpoint: Weights | None = None

    @property
    def block_slots(self) -> list[Slot]:
        return [slot for block in self.blocks for slot in block.slots]

    @property
    def ends(self) -> list[Slot]:
        """The tables of tokens, and the head."""
        return [self.embedding, *self.block_tables, self.head]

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
        if isinstance(checkpoint, QuantizedCheckpoint):
            self.require_place_for(checkpoint.headers)

    def require_place_for(self, stored: Iterable[str]) -> None:
        """The names of a checkpoint's tensors. A layer's own, such as its scales, count as that layer."""
        prefix = f"{self.module.base_model_prefix}."
        layers = {slot.name.removeprefix(prefix) for slot in self.slots}
        others = {name.removeprefix(prefix) for name in self.module.state_dict()}
        unused = (
            name
            for name in stored
            if (bare := name.removeprefix(prefix)) not in others and bare.rpartition(".")[0] not in layers
        )
        require_harmless(
            unused, self.module, self.source.reference, self.source.layers, self.source.is_text_part
        )

    @property
    def weights(self) -> Weights:
        assert self._checkpoint is not None
        return self._checkpoint

    @property
    def is_quantized(self) -> bool:
        weights = self.weights
        return isinstance(weights, QuantizedCheckpoint) and bool(
            weights.narrow_floats or any(layer.bits for layer in weights.layers.values())
        )

    def move_to(self, device: torch.device) -> None:
        self.device = device
        self.module.to(device)

    def write_description(self, folder: Path) -> None:
        """The config and the tokenizer, for a variant."""
        if self.source.folder:
            copy_description(self.source.folder, folder)
        if (
            self.source.layers
            or self.source.quantization_config
            or not self.source.folder
            or self.source.is_text_part
            or self.source.base
        ):
            self.module.config.tie_word_embeddings = self.ties_head
            self.module.config.architectures = [type(self.module).__name__]
            self.module.config.to_json_file(folder / "config.json")

    @contextlib.contextmanager
    def filled(self, slots: Sequence[Slot]) -> Iterator[None]:
        try:
            self.fill(slots)
            yield
        finally:
            self.empty(slots)

    def fill(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            slot.values = self._read_matrix(slot).to(self.device)
            if slot.biased:
                slot.offsets = self.weights.read(f"{slot.name}.bias").to(self.device)
        for table in self.block_tables if self.embedding in slots else ():
            table.read_rows = functools.partial(self.weights.read_rows, table.name)

    def empty(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            slot.values = slot.offsets = None
        for table in self.block_tables if self.embedding in slots else ():
            table.read_rows = None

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

    def _find_stack(self) -> nn.ModuleList:
        stacks = [stack for stack in self.module.modules() if isinstance(stack, nn.ModuleList) and len(stack)]
        if not stacks:
            raise self.unsupported("it has no stack of blocks")
        return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))

    def _routers(self) -> set[nn.Module]:
        routers = (
            module
            for module in self._stack.modules()
            # The gate of a shared expert is a single row.
            if self.mixtures
            and (type(module).__name__.endswith(_ROUTERS) or vars(module).get("out_features") == 1)
        )
        return {part for router in routers for part in router.modules()}

    def _replace_with_stand_ins(
        self, embedding: nn.Embedding, head: nn.Linear, markers: Iterator[int]
    ) -> dict[nn.Module, Slot]:
        """Routers stay in floats, and so do small projections outside the blocks, as in OPT-350m."""
        slots: dict[nn.Module, Slot] = {}
        compressed = {head, *self._stack.modules()} - self._routers()
        for name, layer in list(self.module.named_modules()):
            if layer is embedding:
                sizes, scale = embedding.weight.shape[::-1], getattr(embedding, "embed_scale", None)
                slots[layer] = EmbeddingSlot(name, sizes[0], sizes[1], next(markers), scale and float(scale))
            elif type(layer).__name__ in _LINEAR_TYPES and layer in compressed:
                transposed = isinstance(layer, Conv1D)
                outputs, inputs = layer.weight.t().shape if transposed else layer.weight.shape
                slots[layer] = Slot(
                    name, inputs, outputs, next(markers), biased=layer.bias is not None, transposed=transposed
                )
            else:
                continue
            self.module.set_submodule(name, slots[layer])
        return slots

    def _replace_block_tables(self, markers: Iterator[int]) -> list[EmbeddingSlot]:
        """Gemma 4 also gives each block a row of a table of its own."""
        name = "model.embed_tokens_per_layer"
        if (whole := dict(self.module.named_modules()).get(name)) is None:
            return []
        (tokens, width), count = whole.weight.shape, len(self._stack)
        tables = [
            EmbeddingSlot(f"{name}.{at}", width // count, tokens, next(markers), float(whole.embed_scale))
            for at in range(count)
        ]
        self.module.set_submodule(name, SideBySide(tables))
        return tables

    def _find_blocks(self) -> list[Block]:
        inner, routers = (set(self.stand_ins) - set(self.ends), self._routers())
        if not inner:
            raise self.unsupported("its blocks have no linear layers")
        for layer in self._stack.modules():
            has_matrices = any(weight.ndim > 1 for weight in layer.parameters(recurse=False))
            is_filter = (
                isinstance(layer, nn.Conv1d) and layer.groups == layer.in_channels
            )  # It stays in floats.
            if has_matrices and not (is_filter or isinstance(layer, Slot)) and layer not in routers:
                raise self.unsupported(
                    f"its blocks hold matrices outside plain linear layers ({type(layer).__name__})"
                )
        traced, blocks = self._trace_groups(inner), []
        for block in self._stack:
            inside = set(block.modules())
            parts = (
                group[0].groups if isinstance(group[0], Mixture) else [group]
                for group in traced
                if group[0] in inside
            )
            blocks.append(Block(block, tuple(itertools.chain(*parts))))
        return blocks

    def _trace_groups(self, slots: set[Slot]) -> list[Group]:
        calls: list[tuple[torch.Tensor, Slot]] = []

        def recorder(slot: Slot) -> Tap:
            return lambda x: calls.append((x, slot))

        with tapped({slot: recorder(slot) for slot in slots}), torch.no_grad():
            self.module(torch.zeros((1, 2), dtype=torch.long), use_cache=False)
        if len(calls) != len(slots) or {slot for _, slot in calls} != slots:
            raise self.unsupported("it does not run each linear layer exactly once")
        readers: dict[int, list[Slot]] = {}
        for tensor, slot in calls:
            readers.setdefault(id(tensor), []).append(slot)
        return [tuple(group) for group in readers.values()]

    def unsupported(self, cause: str) -> InputError:
        return InputError(
            f"ovbench cannot compress {self.source.reference} ({self.source.config['model_type']}): {cause}. "
            "`ovbench run SOURCE --engine torch` times it uncompressed, and a GGUF file of it runs as it is.",
            Cause.UNSUPPORTED,
        )


def open_weights(model: MetaModel) -> Weights:
    if model.source.synthetic:
        return SyntheticWeights(bool(model.mixtures))
    settings = model.source.declared_quantization()
    model.source.fetch_weights()
    given = (model.source.checkpoint, settings, model.module.base_model_prefix)
    if model.source.base:
        return AdaptedCheckpoint(*given, (model.embedding.name, model.head.name), ties_head=model.ties_head)
    return QuantizedCheckpoint(*given)
