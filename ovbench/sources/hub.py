"""Downloads from the Hugging Face Hub, with its failures put in plain words."""

import contextlib
import fnmatch
import logging
from collections.abc import Iterator
from pathlib import Path

import httpx
from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from ovbench.errors import InputError, summarize
from ovbench.sources.checkpoint import Header
from ovbench.sources.weight_files import PATTERNS, is_weights_name
from ovbench.system.console import say
from ovbench.system.machine import require_disk

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
_UNREACHABLE = (
    errors.LocalEntryNotFoundError,
    errors.HfHubHTTPError,
    errors.OfflineModeIsEnabled,
    httpx.HTTPError,
)

logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def fetch_description(repo: str, revision: str | None) -> Path:
    """The snapshot folder, with the config and tokenizer but not yet the weights."""
    with _explained(repo), disable_progress_bars():
        config = Path(hf_hub_download(repo, "config.json", revision=revision))
        snapshot_download(repo, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns=["*/*"])
    return config.parent


def fetch_weights(repo: str, folder: Path) -> None:
    """Complete the snapshot in `folder`, whose name is its commit, with one format of its weights."""
    with _explained(repo):
        missing = _missing_weights(repo, folder)
        if missing:
            require_disk(Path(constants.HF_HUB_CACHE), sum(missing.values()), f"Downloading {repo}")
            say(f"Downloading the weights of {repo} ...")
        for name in missing:
            hf_hub_download(repo, name, revision=folder.name)


def fetch_headers(repo: str, folder: Path) -> dict[str, Header] | None:
    """None when the weights are in `folder` afterwards: pickles have no headers, and are downloaded."""
    with _explained(repo):
        missing = _missing_weights(repo, folder)
    if missing and not any(folder.glob("*.safetensors")):
        with contextlib.suppress(*_UNREACHABLE, errors.SafetensorsParsingError):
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


def _missing_weights(repo: str, folder: Path) -> dict[str, int]:
    """With their sizes."""
    try:
        listed = HfApi().model_info(repo, revision=folder.name, files_metadata=True).siblings or []
    except _UNREACHABLE:
        if any(any(folder.glob(pattern)) for pattern in PATTERNS):
            return {}
        raise
    sizes = {
        file.rfilename: file.size or 0
        for file in listed
        if "/" not in file.rfilename and is_weights_name(file.rfilename)
    }
    wanted = next(
        (found for pattern in ("model*.safetensors", *PATTERNS) if (found := fnmatch.filter(sizes, pattern))),
        [],
    )
    return {name: sizes[name] for name in wanted if not (folder / name).exists()}


def fetch_dataset_file(repo: str, name: str) -> Path | None:
    try:
        with disable_progress_bars():
            return Path(hf_hub_download(repo, name, repo_type="dataset"))
    except _UNREACHABLE:
        return None


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"'{repo}' is neither a folder nor a model on the Hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repo} has no such revision. Its page on the Hub lists its branches.") from None
    except errors.RemoteEntryNotFoundError:
        raise InputError(
            f"{repo} has no config.json on the Hub. Name a transformers checkpoint, not GGUF files."
        ) from None
    except _UNREACHABLE as error:
        raise InputError(
            f"'{repo}' is not a folder, and the Hub did not deliver it: it is missing or gated, "
            f"or the Hub cannot be reached ({summarize(error.__cause__ or error)[:120]}). "
            "Check the name and the connection, run `hf auth login`, or give a checkpoint folder."
        ) from None
