"""What ovbench downloads from the Hugging Face Hub: a model's description, its weights, and a text."""

import contextlib
import fnmatch
import functools
import json
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.utils import disable_progress_bars

from ovbench.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ovbench.models.views import Header
from ovbench.models.weight_files import PATTERNS, has_weights, is_weights_name
from ovbench.system.console import say, warn
from ovbench.system.errors import InputError
from ovbench.system.files import cache_folder, hash_json, read_json_object, write_atomically
from ovbench.system.hub_access import (
    TIMEOUT_SECONDS,
    UNREACHABLE,
    explained,
    newest_file,
    patiently,
    remove_dead_downloads,
)
from ovbench.system.machine import require_disk

_SMALL_SUFFIXES = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py")


def fetch_description(repo: str, revision: str | None, is_usable: Callable[[Path], bool]) -> Path:
    """The snapshot folder, with the config and tokenizer but not yet the weights."""
    with explained(repo), disable_progress_bars():
        try:
            folder = newest_file(repo, "config.json", revision).parent
        except errors.RemoteEntryNotFoundError:
            folder = newest_file(repo, ADAPTER_CONFIG, revision).parent
        except UNREACHABLE:
            if not isinstance(cached := try_to_load_from_cache(repo, ADAPTER_CONFIG, revision=revision), str):
                raise
            folder = Path(cached).parent
        names = _listing(repo, folder, lambda folder: is_usable(folder) or (folder / ADAPTER_CONFIG).exists())
        if any(is_weights_name(name) for pattern in PATTERNS for name in fnmatch.filter(names, pattern)):
            wanted = [name for name in names if name.endswith(_SMALL_SUFFIXES) and name != ADAPTER_CONFIG]
        else:
            wanted = [name for name in names if name.endswith(_SMALL_SUFFIXES)]
            wanted += [name for name in ADAPTER_WEIGHTS if name in names][:1]
        for name in wanted:
            if not (folder / name).exists():
                _download(repo, name, folder)
    return folder


def fetch_weights(repo: str, folder: Path) -> None:
    """Complete the snapshot in `folder`, whose name is its commit, with one format of its weights."""
    remove_dead_downloads(folder)
    with explained(repo):
        missing = _missing_weights(repo, folder)
        if missing:
            require_disk(Path(constants.HF_HUB_CACHE), sum(missing.values()), f"Downloading {repo}")
            say(f"Downloading the weights of {repo} ...")
        for name in missing:
            _download(repo, name, folder)


def fetch_headers(repo: str, folder: Path) -> dict[str, Header] | None:
    """None when the weights are in `folder` afterwards: pickles have no headers, and are downloaded."""
    with explained(repo):
        missing = _missing_weights(repo, folder)
    if missing and not any(folder.glob("*.safetensors")):
        with contextlib.suppress(*UNREACHABLE, errors.SafetensorsParsingError):
            files = [
                HfApi().parse_safetensors_file_metadata(repo, name, revision=folder.name) for name in missing
            ]
            return {
                name: Header(tuple(info.shape), info.dtype)
                for file in files
                for name, info in file.tensors.items()
            }
    fetch_weights(repo, folder)
    return None


def _download(repo: str, name: str, folder: Path) -> None:
    url = hf_hub_url(repo, name, revision=folder.name)
    patiently(lambda: get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS))  # As in `newest_file`.
    hf_hub_download(repo, name, revision=folder.name)


def _missing_weights(repo: str, folder: Path) -> dict[str, int]:
    """With their sizes."""
    sizes = {
        name: size for name, size in _listing(repo, folder, has_weights).items() if is_weights_name(name)
    }
    wanted = next(
        (found for pattern in ("model*.safetensors", *PATTERNS) if (found := fnmatch.filter(sizes, pattern))),
        [],
    )
    return {name: sizes[name] for name in wanted if not (folder / name).exists()}


def _listing(repo: str, folder: Path, is_usable: Callable[[Path], bool]) -> dict[str, int]:
    """The sizes of a commit's files. They are kept, as they tell a half-filled folder without the Hub."""
    kept = cache_folder() / "hub" / f"{hash_json([constants.ENDPOINT, repo, folder.name])[:32]}.json"
    with contextlib.suppress(InputError):
        return read_json_object(kept)
    ask = functools.partial(
        HfApi().model_info, repo, revision=folder.name, files_metadata=True, timeout=TIMEOUT_SECONDS
    )
    try:
        listed = patiently(ask).siblings or []
    except UNREACHABLE:
        if not is_usable(folder):
            raise
        warn(f"The Hub did not list the files of {repo}, so those in the cache are taken as complete.")
        return {}
    sizes = {file.rfilename: file.size or 0 for file in listed if "/" not in file.rfilename}
    with contextlib.suppress(OSError):
        write_atomically(kept, json.dumps(sizes))
    return sizes
