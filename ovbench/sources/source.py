"""Turns what the user typed (a Hub id, a checkpoint folder or a card) into a source."""

import dataclasses
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.errors import InputError, suggest
from ovbench.files import hash_file, hash_json, read_json_object
from ovbench.sources.cards import builtin_cards, card_name, card_reference, find_card, read_card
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
    reference: str  # Finds the source again from any folder: a Hub id, a built-in card or an absolute path.
    folder: Path | None  # None for a card, which has only its config.
    config: dict[str, Any]
    revision: str | None = None  # The commit, for a model on the Hub.
    synthetic: bool = False
    layers: int | None = None  # Set for a cut-down model.
    stand_in_for: str | None = None
    float_activations: tuple[str, ...] = ()  # For synthetic weights, whose sensitivity means nothing.

    @property
    def checkpoint(self) -> Path:
        assert self.folder and not self.synthetic
        return self.folder

    def content_hash(self) -> str:
        if self.synthetic:
            return hash_json(["synthetic", self.config, self.float_activations])
        content: object = self.revision
        if not content:
            described_by = [self.checkpoint / name for name in ("config.json", *TOKENIZER_FILES)]
            files = [path for path in described_by if path.exists()] + weight_files(self.checkpoint)
            content = {path.name: hash_file(path) for path in files}
        return hash_json([content, self.layers] if self.layers else content)

    def fetch_weights(self, parameters: int) -> None:
        if self.revision:
            from ovbench.sources import hub

            is_fp32 = (self.config.get("dtype") or self.config.get("torch_dtype") or "float32") == "float32"
            hub.fetch_weights(self.reference, self.checkpoint, parameters * (4 if is_fp32 else 2))


def resolve_source(reference: str, models: Path = Path("models"), *, synthetic: bool = False) -> Source:
    """With `synthetic`, a card that has a config needs no Hub."""
    if card_path := find_card(reference, models):
        return _from_card(card_path, synthetic)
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
    return _from_hub(reference, path.name.lower())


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


def _from_card(path: Path, synthetic: bool) -> Source:
    card = read_card(path)
    if card.hub_id and not (synthetic and card.config):
        source = _from_hub(card.hub_id, card_name(path))
    else:
        assert card.config
        require_causal_lm(card.config, str(path))
        source = Source(card_name(path), card_reference(path), None, card.config, synthetic=True)
    return dataclasses.replace(
        source, stand_in_for=card.stand_in_for, float_activations=card.float_activations
    )


def _from_hub(repo: str, name: str) -> Source:
    from ovbench.sources import hub

    folder = hub.fetch_description(repo)
    return Source(name, repo, folder, _read_config(folder, repo), folder.name)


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
