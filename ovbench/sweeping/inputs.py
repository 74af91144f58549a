"""The local files that a sweep's cases read. A case is done only while they are as they were."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ovbench.artifacts.llama.gguf_file import is_gguf, parts_of
from ovbench.artifacts.manifest import MANIFEST_FILE
from ovbench.artifacts.variant import variant_folders
from ovbench.models.adapters import ADAPTER_CONFIG, adapter_weights, base_of, is_adapter
from ovbench.models.cards import find_card, read_card
from ovbench.models.weight_files import weight_files
from ovbench.sweeping.plan import Entry
from ovbench.system.checksums import checksum, checksums_of_ir
from ovbench.system.errors import InputError
from ovbench.system.files import hash_json
from ovbench.system.model_files import TOKENIZER_FILES, description_hash
from ovbench.system.tables import SUFFIXES
from ovbench.text.chats import load_chats
from ovbench.text.corpus import WIKITEXT, load_text


class Inputs:
    def __init__(self, keywords: dict[str, Any]) -> None:
        self._calibration = keywords.get("calibration")
        self._of_model = functools.cache(functools.partial(_of_model, keywords["out"]))
        self._of_text, self._of_task = functools.cache(_of_text), functools.cache(_of_task)
        self._of_description, self._of_chats = functools.cache(_of_description), functools.cache(_of_chats)

    def hashes_of(self, entry: Entry) -> dict[str, str | None]:
        """For its labels. They are missing when a file cannot be read here."""
        with contextlib.suppress(InputError, OSError):
            reference = entry.model.reference
            calibration = self._calibration if entry.variants.gguf and not entry.model.synthetic else None
            details = [
                self._of_text(calibration),
                self._of_description(reference),
                *map(self._of_chats, self._text_files(entry)),
            ]
            return {
                "inputs": hash_json([self._of_model(reference), self._texts(entry)]),
                "details": hash_json(details),
            }
        return {}

    def require_texts(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._texts(entry)

    def _text_files(self, entry: Entry) -> tuple[str | None, str | None]:
        reads_text = not entry.model.synthetic and any(
            part.recipe.needs_text for part in entry.variants.parts
        )
        return self._calibration if reads_text and entry.builds else None, entry.keywords.get("data")

    def _texts(self, entry: Entry) -> list[str | None]:
        texts = self._text_files(entry)
        asked = [prompts] if (prompts := entry.planned.case.work.prompts) else []  # It holds their hash.
        return [*asked, *map(self._of_text, texts), *map(self._of_task, entry.keywords.get("tasks", ()))]


def _of_model(models: Path, reference: str) -> object:
    """A model on the Hub, or a folder of variants, has nothing here that could change."""
    if is_gguf(Path(reference)):
        return [checksum(part) for part in parts_of(Path(reference))]
    if card := find_card(reference, models):
        return read_card(card).model_dump(include={"hub_id", "config", "float_activations"})
    if is_adapter(folder := Path(reference)):
        base = _of_model(models, base_of(folder, reference))
        return [base, checksum(folder / ADAPTER_CONFIG), checksum(adapter_weights(folder))]
    if not (folder / "config.json").is_file():
        return None
    described_by = (folder / name for name in ("config.json", *TOKENIZER_FILES))
    return {path.name: checksum(path) for path in (*described_by, *weight_files(folder)) if path.exists()}


def _of_description(reference: str) -> object:
    """Also the weights of variants that were made elsewhere, as nothing else verifies them."""
    if not (folder := Path(reference)).is_absolute():
        return None
    foreign = (variant for variant in variant_folders(folder) if not (variant / MANIFEST_FILE).exists())
    return [
        description_hash(folder),
        *([checksums_of_ir(variant), description_hash(variant)] for variant in foreign),
    ]


def _of_chats(reference: str | None) -> str | None:
    with contextlib.suppress(InputError):  # `chat: off` reads what is no conversation.
        return chats.sha256 if (chats := load_chats(reference, "auto", "chats", 0)) else None
    return None


def _of_text(reference: str | None) -> str | None:
    return load_text(reference, "scoring").sha256 if reference and reference.lower() != WIKITEXT else None


def _of_task(task: str) -> str | None:
    return checksum(Path(task)) if Path(task).suffix.lower() in (".yaml", *SUFFIXES) else None
