"""A source's tensors on their way into a GGUF file. None is read before it is written."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ovbench.models.meta_model import MetaModel
from ovbench.models.mixtures import ROLES, Mixture
from ovbench.models.slots import SideBySide, Slot

Read = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Tensor:
    name: str  # As in transformers.
    shape: tuple[int, ...]
    parts: Sequence[Read]  # Of equal sizes, along `axis`.
    is_matrix: bool = False  # llama.cpp takes all others in f32.
    layers: Sequence[str] = ()  # Those whose inputs make its importance matrix.
    axis: int = 0
    input_order: torch.Tensor | None = None

    @classmethod
    def of(cls, name: str, values: torch.Tensor) -> "Tensor":
        return cls(name, tuple(values.shape), [values.detach])

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        whole = torch.empty(self.shape, dtype=dtype)
        for place, read in zip(whole.chunk(len(self.parts), self.axis), self.parts, strict=True):
            values = read() if self.input_order is None else read()[:, self.input_order]
            place.copy_(values.reshape(place.shape))
        return whole

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor], **keys: object) -> "Tensor":
        (read,) = self.parts
        return replace(self, parts=[lambda: change(read())], **keys)  # type: ignore[arg-type]


def tensors_of(model: MetaModel) -> Iterator[Tensor]:
    def matrices(name: str, shape: tuple[int, ...], slots: Sequence[Slot], axis: int = 0) -> Iterator[Tensor]:
        parts = [
            functools.partial(model.weights.read_matrix, slot.stored_as, slot.transposed) for slot in slots
        ]
        yield Tensor(f"{name}.weight", shape, parts, True, [slot.name for slot in slots], axis)
        if slots[0].biased:
            parts = [functools.partial(model.weights.read, f"{slot.name}.bias") for slot in slots]
            yield Tensor(f"{name}.bias", shape[:-1], parts)

    for name, module in model.module.named_modules():
        if isinstance(module, Mixture):
            for role, slots in zip(ROLES, zip(*module.experts, strict=True), strict=True):
                yield from matrices(f"{name}.{role}", (len(slots), slots[0].outputs, slots[0].inputs), slots)
        elif isinstance(module, SideBySide):
            tables = model.block_tables
            yield from matrices(name, (tables[0].outputs, len(tables) * tables[0].inputs), tables, axis=1)
        elif not isinstance(module, Slot):
            for key, values in module.named_parameters(name, recurse=False):
                yield Tensor.of(key, values)
        elif module not in model.block_tables and not (module is model.head and model.ties_head):
            yield from matrices(name, (module.outputs, module.inputs), [module])
