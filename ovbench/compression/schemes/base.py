"""What a scheme tells the build. Reading a recipe loads no heavy library, so schemes import those late."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ovbench.artifacts.manifest import Audit, LayerAudit
from ovbench.compression.schemes.encoded import Encoded
from ovbench.models.sizes import Widths
from ovbench.system.yaml_files import Strict

if TYPE_CHECKING:
    import torch

    from ovbench.compression.fit.blocks import BlockFitter
    from ovbench.compression.schemes.observed import Observed
    from ovbench.models.meta_model import MetaModel
    from ovbench.models.slots import Group, Slot

LOGIT_COPIES = 6  # While a loss on the logits is computed.
PROBE_WINDOWS = 2  # On which the cost of int8 activations is measured.


class Footprint(NamedTuple):
    """Counts of values, which the memory of a build follows."""

    block: int
    largest_matrix: int
    head: int
    logits: int  # Of one window.
    inputs: int  # Of a block's layers, for one token.
    widest_input: int
    tokens: int  # Of the calibration.


class Encoding(NamedTuple):
    layers: dict[Slot, Encoded]
    activation_errors: dict[str, float]  # What int8 activations cost, for the layers that were measured.


class Scheme(Strict):
    """Its fields are its recipe keys, and part of the fingerprint unless they are None.

    This class itself leaves the weights in f32, as a recipe without a `quantize` section does.
    """

    scheme: str = "fp32"

    element_type: ClassVar[str] = "f32"
    bytes_a_weight: ClassVar[int] = 4
    integer_bits: ClassVar[int | None] = None  # Of weights that ovbench's kernel can run.
    keeps_checkpoint: ClassVar[bool] = False  # Its types and zeros are not known from the recipe.
    observes_head: ClassVar[bool] = False
    measures_activations: ClassVar[bool] = False  # It tries int8 on each input of each block.
    fits_blocks: ClassVar[bool] = False  # Later blocks see its rounding, so it shares no pass with others.

    @classmethod
    def tag(cls) -> str:
        return cls.model_fields["scheme"].default

    @property
    def needs_text(self) -> bool:
        return False

    @property
    def observed_tokens(self) -> int:
        """How many samples of each layer's input calibration must keep."""
        return 0

    def widths(self, source_bits: int | None = None) -> Widths:
        return Widths(self.bytes_a_weight, self.bytes_a_weight)

    def working_bytes(self, sizes: Footprint) -> int:
        """The memory that encoding real weights takes, where that is more than reading them."""
        return 0

    def require_keeps_zeros(self) -> None:
        """Raises ValueError if it cannot follow pruning."""

    def require_fit(self, model: MetaModel, variant: str) -> None:
        """Raises InputError if it cannot encode this model."""

    def notes(self, model: MetaModel) -> list[str]:
        return []

    def block_fitter(self, model: MetaModel, windows: torch.Tensor) -> BlockFitter | None:
        """Where it `fits_blocks`. Real weights then do not come to `encode_together`."""
        return None

    def encode_together(
        self, model: MetaModel, groups: Sequence[Group], observed: Observed | None
    ) -> Encoding:
        """Of a block or the head, the layers that take more than `encode_alone`."""
        return Encoding({}, {})

    def encode_alone(self, model: MetaModel, slot: Slot, *, pruned: bool) -> Encoded:
        return Encoded(slot.matrix.cpu().numpy())

    def stored_type(self, layer: LayerAudit) -> str:
        return self.element_type

    def misses(self, audit: Audit) -> Iterator[str]:
        """Where a saved variant is not what this scheme promises."""
        for layer in audit.layers:
            if layer.weight_type != self.stored_type(layer):
                yield f"{layer.name} is stored as {layer.weight_type}, not {self.stored_type(layer)}"
