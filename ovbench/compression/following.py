"""Keeps a variant's tokenizer, chat template and generation settings the same as its source's."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from ovbench.artifacts.locks import unused
from ovbench.artifacts.manifest import Manifest, SourceRecord, TextRecord, read_manifest
from ovbench.artifacts.variant import own_files_of, variant_folders
from ovbench.compression.plan import fingerprint_of
from ovbench.models.source import Source
from ovbench.system.console import say
from ovbench.system.errors import InputError
from ovbench.system.files import read_json_object
from ovbench.system.model_files import GENERATION_FILE, description_checksums
from ovbench.system.ownership import remove_own, require_replaceable

_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_IDLE_ON_PLAIN_TEXT = {"chat_template", "eos_token", "pad_token", "padding_side", "model_max_length"}


def follow_source(source: Source, model_folder: Path) -> dict[str, str]:
    """Gives its variants the files that have changed. Returns why some must be built again, by name."""
    outdated = {}
    for folder, manifest in _manifests(model_folder):
        if not (changed := changed_files(source, folder, manifest.source, manifest.copies)):
            continue
        if bearing := [
            name for name in changed if _bears_on_weights(name, source, folder, manifest.calibration)
        ]:
            outdated[folder.name] = (
                f"{folder} was built with another {bearing[0]} than {source.reference} has."
            )
        else:
            with unused(folder):
                _take(changed, source, folder, manifest)
    return outdated


def changed_files(
    source: Source, folder: Path, made: SourceRecord, copies: dict[str, str] | None
) -> list[str]:
    """The source's small files that differ from when `folder` copied them. None count for other weights."""
    if source.synthetic or made.sha256 not in (source.content_hash, source.hash_with_tokenizer_in(folder)):
        return []
    now = description_checksums(source.checkpoint)
    if copies is not None:
        return sorted(name for name in now | copies if now.get(name) != copies.get(name))
    # Without that record, only the times tell a changed source from a copy that the user has edited.
    there = description_checksums(folder)
    return [
        name
        for name in now
        if name not in there
        or (now[name] != there[name] and _modified(source.checkpoint / name) > _modified(folder / name))
    ]


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns


def _manifests(model_folder: Path) -> Iterator[tuple[Path, Manifest]]:
    for folder in variant_folders(model_folder):
        try:
            if manifest := read_manifest(folder):
                yield folder, manifest
        except InputError:  # That is said when the variant is asked for.
            continue


def _bears_on_weights(name: str, source: Source, folder: Path, calibration: TextRecord | None) -> bool:
    if name.endswith(".py"):
        return True
    if name == GENERATION_FILE or calibration is None:
        return False
    if calibration.is_chats:
        return True
    if name in _TOKENIZER_SETTINGS:
        old, new = (
            read_json_object(path) if path.exists() else {}
            for path in (folder / name, source.checkpoint / name)
        )
        return any(old.get(key) != new.get(key) for key in (old | new).keys() - _IDLE_ON_PLAIN_TEXT)
    return not name.endswith(".jinja")


def _take(changed: list[str], source: Source, folder: Path, manifest: Manifest) -> None:
    now, there, is_own = (
        description_checksums(source.checkpoint),
        description_checksums(folder),
        own_files_of(folder),
    )
    stale = [name for name in changed if now.get(name) != there.get(name)]
    require_replaceable(folder, stale, is_own)
    remove_own(folder, (name for name in stale if name in there), is_own)
    for name in (name for name in stale if name in now):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source.checkpoint / name, folder / name)
    manifest.source.sha256, manifest.copies, manifest.is_redescribed = source.content_hash, now, True
    manifest.fingerprint = fingerprint_of(manifest.source, manifest.recipe, manifest.calibration)
    manifest.files = [name for name in manifest.files if (folder / name).exists()]
    manifest.save(folder)
    say(f"{folder} takes the source's new {', '.join(changed)}. Its weights stay as they are.")
