"""A GGUF file on disk, and for one that ovbench made, the record beside it."""

import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ovbench.artifacts.llama.contents import Contents, read_contents
from ovbench.artifacts.manifest import SourceRecord, TextRecord
from ovbench.artifacts.variant import SWEEP_MARK
from ovbench.models.sizes import shape_of
from ovbench.results.schema import Subject
from ovbench.system.checksums import checksum
from ovbench.system.child import call_in_child
from ovbench.system.errors import InputError, OvbenchError
from ovbench.system.files import hash_files, hash_json, read_json_object, stamp_of
from ovbench.system.ownership import IsOwn

GGUF_FOLDER = "gguf"  # In a model's folder. It has a folder for each type.
RECORD_FILE = "gguf.json"
FORMAT_VERSION = 1
WITHOUT_IMATRIX = ("F32", "F16", "BF16", "Q8_0")  # llama.cpp would not read one.
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class GgufRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    file: str
    fingerprint: str
    checksum: str
    source: SourceRecord
    contents: Contents
    made_with: str
    notes: list[str]
    files: list[str]  # What ovbench wrote into its folder.
    calibration: TextRecord | None = None  # Of its importance matrix.
    copies: dict[str, str] | None = None  # Checksums of the source's small files, as they were copied.


@dataclass(frozen=True)
class GgufFile:
    parts: tuple[Path, ...]
    contents: Contents
    stamp: object = None
    record: GgufRecord | None = None
    damage: str | None = None

    @classmethod
    def open(cls, path: Path) -> "GgufFile":
        """Verified. What is wrong with it is in `damage`, as that fails its own rows only."""
        parts, record = parts_of(path), None
        try:
            for part in (part for part in parts if not part.is_file()):
                raise OvbenchError(f"Its part {part.name} is missing.")
            stamp, beside = stamp_of(*parts), read_record(path.parent)
            record = beside if beside and beside.file == path.name else None
            if record and checksum(path) != record.checksum:
                raise OvbenchError("Its checksum differs from when it was made.")
            if record and record.contents.has_tokenizer is None:
                record.contents.has_tokenizer = call_in_child(read_contents, parts).has_tokenizer
            contents = record.contents if record else call_in_child(read_contents, parts)
            return cls(parts, contents, stamp, record)
        except OvbenchError as error:
            remedy = "Make it again with --force." if record else "Check the file, or download it again."
            known = record.contents if record else Contents.unknown(path)
            return cls(parts, known, damage=f"{parts[0]} cannot be used. {error} {remedy}")

    @property
    def path(self) -> Path:
        return self.parts[0]

    @property
    def tokenizer(self) -> Path:
        """The source's own where that is at hand, so that the windows are those of its other variants."""
        return self.path.parent if self.record else self.path

    def subject(self) -> Subject:
        record, known = (
            self.record,
            self.contents.model_dump(include={"synthetic", "weight_bytes", "weight_bits"}),
        )
        if self.damage:
            return Subject(path=str(self.path.absolute()), fingerprint="damaged", **known)
        sums = [checksum(part) for part in self.parts]
        return Subject(
            path=str(self.path.absolute()),
            fingerprint=record.fingerprint if record else hash_files(*self.parts),
            checksum=sums[0] if len(sums) == 1 else hash_json(sums)[:16],
            source=record.source.sha256 if record and not record.source.synthetic else None,
            shape=shape_of(self.contents.config),
            imatrix=bool(record.calibration) if record else self.contents.names_imatrix or None,
            has_tokenizer=self.contents.has_tokenizer,
            stand_in_for=record.source.stand_in_for if record else None,
            **known,
        )

    def require_sound(self) -> None:
        if self.damage:
            raise OvbenchError(self.damage)
        if stamp_of(*self.parts) != self.stamp:
            raise OvbenchError(f"{self.path} changed during the run. Run it again.")


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def parts_of(path: Path) -> tuple[Path, ...]:
    """All the parts of a split file, given any of them."""
    if not (match := _PART.fullmatch(path.name)) or not int(match[2]):
        return (path,)
    numbers = range(1, int(match[2]) + 1)
    return tuple(path.with_name(f"{match[1]}-{number:05}-of-{match[2]}.gguf") for number in numbers)


def gguf_folders(model_folder: Path) -> list[Path]:
    return sorted(path.parent for path in model_folder.glob(f"{GGUF_FOLDER}/[!.]*/{RECORD_FILE}"))


def read_record(folder: Path) -> GgufRecord | None:
    if not (path := folder / RECORD_FILE).exists():
        return None
    content = read_json_object(path)
    if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, from a newer ovbench. Upgrade ovbench to use it.")
    try:
        return GgufRecord.model_validate(content)
    except ValidationError:
        raise InputError(f"{path} is damaged. Delete its folder, and it is made again.") from None


def own_files_in(folder: Path) -> IsOwn:
    """Which files in the folder of a type ovbench wrote."""
    record = read_record(folder)
    listed, copies = (
        {*record.files, RECORD_FILE, SWEEP_MARK} if record else (),
        (record and record.copies) or {},
    )
    return lambda name: checksum(folder / name) == copies[name] if name in copies else name in listed
