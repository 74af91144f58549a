"""Turns what the user typed (a Hub id, a checkpoint folder or a card) into a source."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.errors import InputError, suggest
from ovbench.files import hash_file, hash_json, read_json_object
from ovbench.sources.cards import DEFAULT_VARIANTS, builtin_cards, card_name, find_card, read_card
from ovbench.sources.checkpoint import weight_files
from ovbench.sources.config import require_causal_lm

TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json",
)  # fmt: skip
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Source:
    name: str
    reference: str  # Finds the source again from any folder: a Hub id or an absolute path.
    folder: Path
    config: dict[str, Any]
    revision: str | None = None  # The commit, for a model on the Hub.
    default_variants: tuple[str, ...] = DEFAULT_VARIANTS

    def content_hash(self) -> str:
        if self.revision:
            return hash_json(self.revision)
        described_by = [self.folder / name for name in ("config.json", *TOKENIZER_FILES)]
        files = [path for path in described_by if path.exists()] + weight_files(self.folder)
        return hash_json({path.name: hash_file(path) for path in files})

    def fetch_weights(self, parameters: int) -> None:
        if self.revision:
            from ovbench.sources import hub

            is_fp32 = (self.config.get("dtype") or self.config.get("torch_dtype") or "float32") == "float32"
            hub.fetch_weights(self.reference, self.folder, parameters * (4 if is_fp32 else 2))


def resolve_source(reference: str, models: Path = Path("models")) -> Source:
    if card_path := find_card(reference, models):
        card = read_card(card_path)
        return _from_hub(card.hub_id, card_name(card_path), card.variants)
    path = Path(reference).expanduser()
    if path.exists():
        return _from_folder(path)
    if not _HUB_ID.fullmatch(reference) or (
        len(path.parts) == 2 and path.parts[0] in ("models", models.name)
    ):
        raise InputError(
            f"{reference} does not exist. Give a Hub id, a checkpoint folder or a card. "
            + suggest(path.name, builtin_cards())
        )
    return _from_hub(reference, path.name.lower(), DEFAULT_VARIANTS)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_FILES[:4]) or any(folder.glob("*.tiktoken"))


def copy_model_files(source: Path, destination: Path) -> None:
    """Copy the config and the tokenizer, with any code that they name."""
    for pattern in (
        "config.json",
        "generation_config.json",
        *TOKENIZER_FILES,
        "*.jinja",
        "*.tiktoken",
        "*.py",
    ):
        for path in source.glob(pattern):
            shutil.copyfile(path, destination / path.name)


def _from_hub(repo: str, name: str, variants: tuple[str, ...]) -> Source:
    from ovbench.sources import hub

    folder = hub.fetch_description(repo)
    return Source(name, repo, folder, _read_config(folder, repo), folder.name, variants)


def _from_folder(path: Path) -> Source:
    if not (path / "config.json").is_file():
        raise InputError(
            f"{path} has no config.json. Give a Hugging Face checkpoint folder, a Hub id or a card."
        )
    folder = path.resolve()
    name = path.name if path.name not in ("", "..") else folder.name
    return Source(name.lower(), str(folder), folder, _read_config(folder, str(path)))


def _read_config(folder: Path, shown_as: str) -> dict[str, Any]:
    config = read_json_object(folder / "config.json")
    require_causal_lm(config, shown_as)
    return config
