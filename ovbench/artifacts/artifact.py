"""What a case runs, as far as that is known. A sweep plans before anything is built."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from ovbench.artifacts.graph_set import KERNELS, suits, usual_kernel
from ovbench.artifacts.llama.gguf_file import GgufFile, GgufRecord
from ovbench.artifacts.manifest import Manifest
from ovbench.artifacts.variant import Variant
from ovbench.models.sizes import shape_of
from ovbench.models.source import Source
from ovbench.results.schema import Subject
from ovbench.system.files import hash_json
from ovbench.system.model_files import description_hash


@dataclass(frozen=True)
class Artifact:
    """An engine names the subclass that it runs."""

    model: str
    name: str
    config: dict[str, Any]  # Empty when it is not at hand.
    synthetic: bool = False
    weight_bytes: int | None = None  # An estimate.
    problem: str | None = None

    # A file that the user brings may be damaged. That fails its own rows, and not the whole command.
    fails_alone: ClassVar[bool] = False

    @property
    def is_hybrid(self) -> bool:
        return False

    @property
    def each_pass_reads_all(self) -> bool:
        """Of the weights that any pass reads. A mixture of experts and a hybrid read only a part."""
        return bool(self.config) and not self.config.get("num_experts_per_tok") and not self.is_hybrid

    @property
    def origin(self) -> Manifest | GgufRecord | None:
        """What ovbench made it from, if it did."""
        return None

    @property
    def source_hash(self) -> str | None:
        return self.origin.source.sha256 if self.origin else None

    @property
    def model_folders(self) -> list[Path]:
        """Where it lies with the other artifacts of its model."""
        return []

    @property
    def tokenizer(self) -> Path | None:
        """A folder, or the GGUF file that holds it."""
        return None

    @property
    def vocabulary(self) -> int | None:
        return self.config.get("vocab_size")

    def subject(self) -> Subject:
        """Its identity and size, for its results."""
        return Subject(path="", fingerprint="", synthetic=self.synthetic)

    def require_unchanged(self) -> None:
        pass


@dataclass(frozen=True)
class Variants(Artifact):
    """One variant, or the two of a hybrid, of which the first prefills and the last decodes."""

    parts: Sequence[Variant] = ()  # Once they are built.
    count: int = 1
    our_kernel: str | None = None  # It runs with that of ovbench's too, unasked.
    possible_kernels: Sequence[str] = KERNELS
    recipe_changes: str | None = None  # From the built-in recipe of its name.
    drafts: Sequence[Variant] = ()  # Small models that may guess for it.

    @classmethod
    def of(cls, *parts: Variant, name: str | None = None) -> "Variants":
        last = parts[-1]
        known = (last.model, name or last.name, last.config, last.synthetic)
        return cls(*known, parts=parts, count=len(parts), our_kernel=usual_kernel(last))

    @property
    def is_hybrid(self) -> bool:
        return self.count > 1

    def with_our_kernel(self) -> "Variants":
        """Also where its recipe was not made for that."""
        is_packable = not self.our_kernel and suits(self.parts[-1], "packed")
        return replace(self, our_kernel="packed") if is_packable else self

    @property
    def usual_kernels(self) -> tuple[str, ...]:
        return ("stock", self.our_kernel) if self.our_kernel else ("stock",)

    @property
    def origin(self) -> Manifest | None:
        return self.parts[0].manifest

    @property
    def model_folders(self) -> list[Path]:
        return [part.folder.parent for part in self.parts]

    @property
    def tokenizer(self) -> Path:
        return self.parts[-1].folder

    @property
    def vocabulary(self) -> int | None:
        return self.parts[-1].vocabulary

    def subject(self) -> Subject:
        subject = self.parts[-1].subject()
        subject.recipe_changes = self.recipe_changes
        if self.model != self.parts[-1].model:  # It is to be compared as that other model.
            subject.source = subject.shape = None
        both = {"fingerprint": hash_json([part.fingerprint for part in self.parts]), "hybrid": True}
        return subject.model_copy(update=both) if self.is_hybrid else subject

    def require_unchanged(self) -> None:
        for part in self.parts:
            part.require_unchanged()


@dataclass(frozen=True)
class Gguf(Artifact):
    file: GgufFile | None = None  # Once it is made, and llama.cpp is there to read it.

    fails_alone = True

    @property
    def each_pass_reads_all(self) -> bool:
        return bool(self.file and not self.file.contents.is_mixture)

    @property
    def origin(self) -> GgufRecord | None:
        return self.file.record if self.file else None

    @property
    def model_folders(self) -> list[Path]:
        return [self.file.path.absolute().parents[2]] if self.file and self.file.record else []

    @property
    def tokenizer(self) -> Path | None:
        return self.file.tokenizer if self.file and not self.file.damage else None

    def subject(self) -> Subject:
        return self.file.subject() if self.file else super().subject()

    def require_unchanged(self) -> None:
        if self.file:
            self.file.require_sound()


@dataclass(frozen=True)
class Checkpoint(Artifact):
    """The source itself, for which nothing is built."""

    source: Source | None = None
    recipes: Sequence[str] = ()  # Those that were asked for.
    unmeasured: Sequence[str] = ()  # Those that no other engine runs.

    @property
    def source_hash(self) -> str | None:
        return self.source.content_hash if self.source else None

    @property
    def tokenizer(self) -> Path | None:
        return self.source.checkpoint if self.source else None

    def subject(self) -> Subject:
        if not (source := self.source):
            return super().subject()
        return Subject(
            path=source.reference,
            fingerprint=source.content_hash,
            source=None if source.synthetic else source.content_hash,
            shape=shape_of(source.config),
            description=description_hash(source.folder) if source.folder else None,
            synthetic=source.synthetic,
            stand_in_for=source.stand_in_for,
        )
