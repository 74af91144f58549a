"""`ovbench.json`: how a variant was made, and what its saved weights hold."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ovbench.system.errors import InputError
from ovbench.system.files import read_json_object, write_atomically
from ovbench.text.corpus import Text
from ovbench.text.overlap import sketch

MANIFEST_FILE = "ovbench.json"
FORMAT_VERSION = 1
LARGEST_SAFE_INTEGER = 64  # Two products with 255 still fit a signed 16-bit sum.


class LayerAudit(BaseModel):
    name: str
    shape: tuple[int, int]  # Outputs by inputs.
    is_head: bool
    weight_type: str
    weight_bytes: int
    zeros: int
    largest_integer: int | None  # Magnitude, for 8-bit weights.
    int8_activations: bool
    experts: int = 1  # Each has that shape.
    chosen: int = 1  # Of those, for each token.

    @property
    def parameters(self) -> int:
        return self.experts * self.shape[0] * self.shape[1]

    def share_read(self, tokens: int) -> float:
        """Of its weights, in a pass of so many tokens, where the experts are chosen evenly."""
        return 1 - (1 - self.chosen / self.experts) ** tokens

    @property
    def can_saturate(self) -> bool:
        """Whether a CPU without VNNI could clip this layer's sums."""
        return self.int8_activations and (self.largest_integer or 0) > LARGEST_SAFE_INTEGER


class Audit(BaseModel):
    weight_bytes: int
    sparsity: float  # Of the blocks' linear weights: the head and the embeddings do not count.
    weight_bits: float  # Mean over all linear weights.
    int8_activation_share: float
    layers: list[LayerAudit]
    uncompressed_bytes: int = 0  # Of routers and the like, which are not among the layers.


class SourceRecord(BaseModel):
    reference: str
    revision: str | None
    sha256: str
    synthetic: bool = False
    layers: int | None = None  # Of a cut-down model.
    stand_in_for: str | None = None


class TextRecord(BaseModel):
    name: str
    sha256: str
    sketch: str = ""  # Tells whether a scored text overlaps this one.

    @classmethod
    def of(cls, text: Text) -> "TextRecord":
        return cls(name=text.name, sha256=text.sha256, sketch=sketch(text.content))

    @property
    def is_chats(self) -> bool:
        return self.name.endswith(":calibration-chats")


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    model: str
    variant: str
    fingerprint: str
    recipe: dict[str, Any]
    source: SourceRecord
    calibration: TextRecord | None
    versions: dict[str, str]
    notes: list[str]
    activation_errors: dict[str, float]  # What int8 activations would cost, by layer.
    audit: Audit
    checksums: dict[str, str] = {}  # Of its graphs and weights. This and `files` are empty in older variants.
    files: list[str] = []  # What ovbench wrote into its folder.
    copies: dict[str, str] | None = None  # Checksums of the source's small files, as they were copied.
    is_redescribed: bool = False  # Whether it has taken newer ones since it was built.

    def save(self, folder: Path) -> None:
        write_atomically(folder / MANIFEST_FILE, self.model_dump_json(indent=1))


FUSED = "+"


class Packing(BaseModel):
    """What ovbench's kernel runs of a variant."""

    operations: dict[str, list[str]] = {}  # The layers of each of the kernel's operations.
    formats: dict[str, int] = {}  # The count of weights in each. Version 1 lacks it.

    @property
    def skips_zeros(self) -> bool:
        return bool(self.formats.keys() - {"int4", "int5", "int8"})

    def layers_of(self, node: str) -> list[str]:
        """A fused operation has the names of its parts."""
        return [layer for part in node.split(FUSED) for layer in self.operations.get(part, ())]


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST_FILE
    if not path.exists():
        return None
    content = read_json_object(path)
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, from a newer ovbench. Upgrade ovbench to use it.")
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"{path} is damaged at '{key}'. Rebuild it with `ovbench compress --force`."
        ) from None
