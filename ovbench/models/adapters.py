"""A PEFT adapter as a source: a folder in the cache joins it with links to its base's weights."""

import json
import shutil
from pathlib import Path
from typing import Any

from ovbench.models.checkpoint import stored_views
from ovbench.models.weight_files import weight_files
from ovbench.system.errors import InputError
from ovbench.system.files import cache_folder, folder_lock, hash_json, read_json_object
from ovbench.system.model_files import (
    GENERATION_FILE,
    TEMPLATE_FILE,
    description_files,
    description_hash,
    has_tokenizer,
)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_LINK = ".adapter"  # In the joined folder.
_NOT_MERGEABLE = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "use_qalora",
    "lora_bias",
)
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MERGE_IT = "Merge it with peft's merge_and_unload(), and give the folder that you save it in."


def is_adapter(folder: Path) -> bool:
    """Trainers may save the base's config beside it. With all the weights too, it is a whole model."""
    has_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / ADAPTER_CONFIG).is_file() and not has_weights


def adapter_weights(folder: Path) -> Path:
    for name in ADAPTER_WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise InputError(f"{folder} is an adapter without its {ADAPTER_WEIGHTS[0]}. Copy all its files.")


def base_of(folder: Path, name: str) -> str:
    """A relative path is sought from here, and then from the adapter's folder upwards."""
    settings = read_json_object(folder / ADAPTER_CONFIG)
    if (kind := str(settings.get("peft_type", "LORA")).upper()) != "LORA":
        raise InputError(
            f"{name} is an adapter of the type {kind}, and ovbench merges only LoRA. {_MERGE_IT}"
        )
    unusual = [key for key in _NOT_MERGEABLE if settings.get(key)]
    if str(settings.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
        unusual.append(f"init_lora_weights {settings['init_lora_weights']}")
    if unusual:
        raise InputError(f"{name} is an adapter with {unusual[0]}, which ovbench cannot merge. {_MERGE_IT}")
    if not (base := settings.get("base_model_name_or_path")):
        raise InputError(f"{folder / ADAPTER_CONFIG} names no base. Set base_model_name_or_path in it.")
    places = (start / Path(base).expanduser() for start in (Path(), folder, *folder.parents))
    return next((str(place.absolute()) for place in places if (place / "config.json").is_file()), str(base))


def joined_folder(adapter: Path, base: Path) -> Path:
    """With the base's config, and the adapter's tokenizer and template where it has its own."""
    config, weights = read_json_object(base / "config.json"), adapter_weights(adapter)
    if tokens := _vocabulary_of(weights):
        text: dict[str, Any] = config.get("text_config") or config
        text["vocab_size"] = tokens
    key = [str(adapter), str(base), config, description_hash(adapter), description_hash(base)]
    folder = cache_folder() / "adapters" / hash_json(key)[:24]
    files = dict.fromkeys(description_files(base), base)
    if has_tokenizer(adapter):
        files = {name: base for name in files if name.endswith((".py", GENERATION_FILE, TEMPLATE_FILE))}
        settings = adapter / "tokenizer_config.json"
        if settings.exists() and read_json_object(settings).get("chat_template"):
            files.pop(TEMPLATE_FILE, None)
    with folder_lock(folder):
        if not (folder / ADAPTER_LINK).is_symlink():
            for name, origin in (files | dict.fromkeys(description_files(adapter), adapter)).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(origin / name, folder / name)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "config.json").write_text(json.dumps(config, indent=2))
            (folder / ADAPTER_LINK).symlink_to(adapter)
    return folder


def link_weights(base: Path, joined: Path) -> None:
    wanted = [*weight_files(base), *base.glob("*.index.json"), *base.glob("quant*_config.json")]
    with folder_lock(joined):
        for link in (path for path in joined.iterdir() if path.is_symlink() and path.name != ADAPTER_LINK):
            if link.readlink() not in wanted:
                link.unlink()
        for path in (path for path in wanted if not (joined / path.name).is_symlink()):
            (joined / path.name).symlink_to(path)


def _vocabulary_of(weights: Path) -> int | None:
    """Fine-tunes add tokens, and then save the whole table."""
    ends = ("embed_tokens", "wte", "embed_in", "word_embeddings", "lm_head")
    names = tuple(
        f".{end}{inner}.weight" for end in ends for inner in ("", ".base_layer", ".modules_to_save")
    )
    return next(
        (view.header.shape[0] for name, view in stored_views(weights).items() if name.endswith(names)), None
    )
