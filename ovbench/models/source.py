"""Turns what the user typed (a Hub id, a checkpoint folder or a card) into a source."""

import dataclasses
import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.models.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_LINK,
    adapter_weights,
    base_of,
    is_adapter,
    joined_folder,
    link_weights,
)
from ovbench.models.cards import builtin_cards, card_name, card_reference, find_card, read_card
from ovbench.models.checkpoint import Checkpoint
from ovbench.models.config import require_causal_lm
from ovbench.models.quantized.settings import CONFIG_KEYS, Settings, read_settings
from ovbench.models.text_model import text_part
from ovbench.models.views import Header
from ovbench.models.weight_files import has_weights, refuse_gguf, weight_files
from ovbench.system.errors import InputError, suggest
from ovbench.system.files import hash_file, hash_json, read_json_object
from ovbench.system.model_files import TOKENIZER_FILES, has_tokenizer

_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")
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
    quantization_config: dict[str, Any] = dataclasses.field(default_factory=dict)  # Taken out of `config`.
    is_text_part: bool = False  # Of a model that also sees or hears. `config` is that part's.
    base: "Source | None" = None  # Of an adapter. `folder` then joins the two.

    def declared_quantization(self) -> Settings:
        return read_settings(
            None if self.synthetic else (self.base or self).folder, self.quantization_config, self.reference
        )

    def is_quantized(self) -> bool:
        """By its files, or where they say nothing, by the tensors that are at hand."""
        if self.base and not self.synthetic:
            return self.base.is_quantized()
        if self.synthetic or self.declared_quantization().values:
            return not self.synthetic
        if self.revision and not any(self.checkpoint.glob("*.safetensors")):
            return False
        checkpoint = Checkpoint(self.checkpoint)
        return bool(checkpoint.narrow_floats) or any(
            name.endswith((".qweight", ".weight_scale")) for name in checkpoint.headers
        )

    def remote_headers(self) -> dict[str, Header] | None:
        """For safetensors that are on the Hub only. Other weights are downloaded."""
        from ovbench.models import hub

        stored = self.base or self
        return hub.fetch_headers(stored.reference, stored.checkpoint) if stored.revision else None

    def needs_download(self) -> bool:
        stored = self.base or self
        return bool(stored.revision) and not self.synthetic and not has_weights(stored.checkpoint)

    def for_transformers(self) -> tuple[Path | str | None, str | None]:
        """Where `from_pretrained` finds it, and at which revision."""
        if self.base and not self.synthetic:
            self.fetch_weights()
        return (self.reference, self.revision) if self.revision and not self.base else (self.folder, None)

    @property
    def checkpoint(self) -> Path:
        assert self.folder and not self.synthetic
        return self.folder

    @functools.cached_property
    def content_hash(self) -> str:
        if self.synthetic:
            return hash_json(["synthetic", self.config, self.float_activations])
        return self.hash_with_tokenizer_in(self.checkpoint)

    def hash_with_tokenizer_in(self, folder: Path) -> str:
        """With a variant's copy of the tokenizer, it tells whether all else is as it was."""
        content: object = self.revision
        if self.base:
            adapter = self.checkpoint / ADAPTER_LINK
            files = [
                adapter / ADAPTER_CONFIG,
                adapter_weights(adapter),
                *(folder / name for name in TOKENIZER_FILES),
            ]
            content = [
                self.base.content_hash,
                {path.name: hash_file(path) for path in files if path.exists()},
            ]
        elif not content:
            described_by = [self.checkpoint / name for name in ("config.json", *_QUANTIZATION_FILES)]
            described_by += [folder / name for name in TOKENIZER_FILES]
            files = [path for path in described_by if path.exists()] + weight_files(self.checkpoint)
            content = {path.name: hash_file(path) for path in files}
        return hash_json([content, self.layers] if self.layers else content)

    def fetch_weights(self) -> None:
        if self.base:
            self.base.fetch_weights()
            link_weights(self.base.checkpoint, self.checkpoint)
        elif self.revision:
            from ovbench.models import hub

            hub.fetch_weights(self.reference, self.checkpoint)


def resolve_source(
    reference: str, models: Path = Path("models"), *, synthetic: bool = False, revision: str | None = None
) -> Source:
    """With `synthetic`, a card that has a config needs no Hub."""
    path, card_path = Path(reference).expanduser(), find_card(reference, models)
    if card_path:
        return _from_card(card_path, synthetic, revision)
    if path.exists():
        if revision:
            raise InputError(
                f"--revision picks a branch on the Hub, and {reference} is a folder. Leave it out."
            )
        return _from_folder(path)
    if not _HUB_ID.fullmatch(reference) or (
        len(path.parts) == 2 and path.parts[0] in ("models", models.name)
    ):
        raise InputError(
            f"{reference} does not exist. Give a Hub id, a checkpoint folder or a card. "
            + suggest(path.name, builtin_cards())
        )
    return _from_hub(reference, path.name.lower(), revision)


def _from_card(path: Path, synthetic: bool, revision: str | None) -> Source:
    card = read_card(path)
    if card.hub_id and not (synthetic and card.config):
        source = _from_hub(card.hub_id, card_name(path), revision)
    else:
        assert card.config
        require_causal_lm(card.config, str(path))
        source = Source(card_name(path), card_reference(path), None, card.config, synthetic=True)
    return dataclasses.replace(
        source, stand_in_for=card.stand_in_for, float_activations=card.float_activations
    )


def _from_hub(repo: str, name: str, revision: str | None) -> Source:
    from ovbench.models import hub

    folder = hub.fetch_description(repo, revision, has_tokenizer)
    return _described(name, repo, folder, folder.name)


def _from_folder(path: Path) -> Source:
    if not ((path / "config.json").is_file() or is_adapter(path)):
        refuse_gguf(path)
        raise InputError(
            f"{path} has no config.json. Give a Hugging Face checkpoint folder, a Hub id or a card."
        )
    folder = path.resolve()
    name = path.name if path.name not in ("", "..") else folder.name
    return _described(name.lower(), str(folder), folder, None)


def _described(name: str, reference: str, folder: Path, revision: str | None) -> Source:
    if not is_adapter(folder):
        return _of_checkpoint(name, reference, folder, revision)
    named, at = base_of(folder, reference), read_json_object(folder / ADAPTER_CONFIG).get("revision")
    try:
        if is_adapter(Path(named)):
            raise InputError("It is an adapter too.")
        base = _from_folder(Path(named)) if Path(named).exists() else resolve_source(named, revision=at)
    except InputError as error:
        raise InputError(
            f"{reference} is an adapter for {named}. {error} To name another base, "
            f"set base_model_name_or_path in its {ADAPTER_CONFIG}."
        ) from None
    joined = _of_checkpoint(name, reference, joined_folder(folder, base.checkpoint), revision)
    return dataclasses.replace(joined, base=base)


def _of_checkpoint(name: str, reference: str, folder: Path, revision: str | None) -> Source:
    config = read_json_object(folder / "config.json")
    quantization = {key: config.pop(key) for key in CONFIG_KEYS if key in config}
    text = text_part(config)
    require_causal_lm(text or config, reference)
    return Source(
        name,
        reference,
        folder,
        text or config,
        revision,
        quantization_config=quantization,
        is_text_part=bool(text),
    )
