"""The local files that a sweep's cases read. A case is done only while they are as they were."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ovbench.errors import InputError
from ovbench.runtime.llama.gguf_file import is_gguf, parts_of
from ovbench.sources.cards import find_card, read_card
from ovbench.sources.source import TOKENIZER_FILES
from ovbench.sources.text import WIKITEXT, load_text
from ovbench.sources.weight_files import weight_files
from ovbench.sweeping.plan import Entry
from ovbench.system.checksums import checksum
from ovbench.system.files import hash_json
from ovbench.system.tables import SUFFIXES


class Inputs:
    def __init__(self, keywords: dict[str, Any]) -> None:
        self._calibration = keywords.get("calibration")
        self._of_model = functools.cache(functools.partial(_of_model, keywords["out"]))
        self._of_text, self._of_task = functools.cache(_of_text), functools.cache(_of_task)

    def hash_of(self, entry: Entry) -> str | None:
        """None when one of them cannot be read here."""
        with contextlib.suppress(InputError, OSError):
            return hash_json([self._of_model(entry.model.reference), self._texts(entry)])
        return None

    def require_texts(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._texts(entry)

    def _texts(self, entry: Entry) -> list[str | None]:
        reads_text = not entry.model.synthetic and any(
            part.recipe.needs_text for part in entry.variants.parts
        )
        texts = (self._calibration if reads_text and entry.builds else None, entry.keywords.get("data"))
        asked = [prompts] if (prompts := entry.planned.case.prompts) else []  # It holds their hash.
        return [*asked, *map(self._of_text, texts), *map(self._of_task, entry.keywords.get("tasks", ()))]


def _of_model(models: Path, reference: str) -> object:
    """A model on the Hub, or a folder of variants, has nothing here that could change."""
    if is_gguf(Path(reference)):
        return [checksum(part) for part in parts_of(Path(reference))]
    if card := find_card(reference, models):
        return read_card(card).model_dump(include={"hub_id", "config", "float_activations"})
    if not ((folder := Path(reference)) / "config.json").is_file():
        return None
    described_by = (folder / name for name in ("config.json", *TOKENIZER_FILES))
    return {path.name: checksum(path) for path in (*described_by, *weight_files(folder)) if path.exists()}


def _of_text(reference: str | None) -> str | None:
    return load_text(reference, "scoring").sha256 if reference and reference.lower() != WIKITEXT else None


def _of_task(task: str) -> str | None:
    return checksum(Path(task)) if Path(task).suffix.lower() in (".yaml", *SUFFIXES) else None
