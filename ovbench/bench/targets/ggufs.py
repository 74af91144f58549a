"""The GGUF files of a command: those that are made from its sources, and those that the user brings."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ovbench.artifacts.artifact import Gguf
from ovbench.artifacts.llama.contents import Contents, whole_name
from ovbench.artifacts.llama.gguf_file import (
    GGUF_FOLDER,
    GgufFile,
    GgufRecord,
    is_gguf,
    parts_of,
    read_record,
)
from ovbench.artifacts.llama.library import missing_extra
from ovbench.artifacts.locks import held_file
from ovbench.artifacts.manifest import read_manifest
from ovbench.artifacts.variant import is_variant, variant_folders
from ovbench.bench.targets.target import Target
from ovbench.compression.following import changed_files
from ovbench.compression.settings import Building
from ovbench.compression.to_gguf.build import takes_imatrix
from ovbench.compression.to_gguf.types import refusal
from ovbench.system.checksums import checksum
from ovbench.system.console import say
from ovbench.system.errors import InputError
from ovbench.system.model_files import has_tokenizer


def gguf_files(reference: str) -> list[Path]:
    """The first part of each file that a TARGET means. For any other kind of target, there are none."""
    path = Path(reference).expanduser()
    if path.is_dir():
        files = [file for file in sorted(path.iterdir()) if is_gguf(file)]
        is_checkpoint = (path / "config.json").exists() and any(path.glob("*.safetensors"))
        if not files or is_checkpoint or is_variant(path) or variant_folders(path):
            return []
        return list(dict.fromkeys(parts_of(file)[0] for file in files))
    if is_gguf(path) and not path.exists():
        raise InputError(f"{reference} does not exist. Give the path of a GGUF file on this machine.")
    return [parts_of(path)[0]] if is_gguf(path) else []


def given_files(paths: Iterable[Path], taken: Iterable[tuple[str, str]] = ()) -> dict[Path, Gguf]:
    """By their real paths. Each goes by its type, or by its name where its model has that type twice."""
    once = {path.resolve(): path for path in paths}.values()
    found = {path: _opened(path) for path in once}
    for longer in (whole_name, lambda path: f"{path.absolute().parent.name}/{whole_name(path)}"):
        counts = Counter([*taken, *((file.model, file.name) for file in found.values())])
        found = {
            path: replace(file, name=longer(path)) if counts[file.model, file.name] > 1 else file
            for path, file in found.items()
        }
    return {path.resolve(): file for path, file in found.items()}


def folder_for(target: Target, gguf_type: str, building: Building) -> Path:
    """The type's own, unless the file there has an importance matrix where none is meant, or lacks one."""
    usual = target.model_folder / GGUF_FOLDER / gguf_type
    if not (record := read_record(usual)):
        return usual
    has_text = not record.source.synthetic and has_tokenizer(usual)
    if (is_meant := takes_imatrix(gguf_type, building, has_text=has_text)) == bool(record.calibration):
        return usual
    return usual.with_name(f"{gguf_type}-{'imatrix' if is_meant else 'plain'}")


def missing_types(target: Target, types: Sequence[str], building: Building) -> dict[str, Path]:
    """With their folders. Raises InputError for a stored file that does not match, unless it is to go."""
    if not types or missing_extra():
        return {}
    missing = {}
    for gguf_type in types:
        folder = folder_for(target, gguf_type, building)
        if folder.exists() and any(folder.iterdir()):
            record, source = read_record(folder), target.known_source
            if record is None:
                raise InputError(f"{folder} holds no GGUF file of ovbench's. Move it away first.")
            # The file holds the tokenizer and the template, so it cannot just take new copies.
            if source and (changed := changed_files(source, folder, record.source, record.copies)):
                mismatch: str | None = f"{folder / record.file} has another {changed[0]} than its source."
            elif not (mismatch := _mismatch(folder, record, target, building)):
                continue
            elif not building.force:
                raise InputError(f"{mismatch} Pass --force to make it again, or give the file as a TARGET.")
            say(f"{mismatch} It is made again.")
        missing[gguf_type] = folder
    if missing and (reason := refusal(target.source().config)):
        raise InputError(reason)
    return missing


def made_files(
    target: Target, types: Sequence[str], building: Building, holding: ExitStack
) -> Iterator[Gguf]:
    """Their files cannot be replaced until `holding` closes."""
    model = target.variants_model()
    for gguf_type in types:
        if missing_extra():
            synthetic = any(made.synthetic for made in target.made_from())
            yield Gguf(model, gguf_type, {}, synthetic)
        else:
            path = stored_file(folder_for(target, gguf_type, building))
            holding.enter_context(held_file(path))
            yield replace(_opened(path), model=model)


def stored_file(folder: Path) -> Path:
    record = read_record(folder)
    assert record
    return folder / record.file


def _opened(path: Path) -> Gguf:
    file = None if missing_extra() else GgufFile.open(path)
    known = file.contents if file else Contents.unknown(path)
    return Gguf(known.model, known.type, known.config, known.synthetic, known.weight_bytes, file=file)


def _mismatch(folder: Path, record: GgufRecord, target: Target, building: Building) -> str | None:
    """Without --force, a damaged file fails its own rows later."""
    path = folder / record.file
    if not path.exists():
        return f"{path} is missing."
    if building.force and checksum(path) != record.checksum:
        return f"{path} has changed since it was made."
    if (text := record.calibration) and building.names_other_text(text.sha256):
        return f"{path} has an importance matrix from other text ({text.name})."
    if source := target.source_to_match(record.source):
        if source.content_hash != record.source.sha256:
            target.known_source = source
            return f"{path} was made from other weights than {source.reference} has now."
        return None
    for variant in target.needed:
        if (manifest := read_manifest(variant)) and manifest.source.sha256 != record.source.sha256:
            return f"{path} was made from other weights than {variant}."
    return None
