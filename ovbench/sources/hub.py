"""Downloads from the Hugging Face Hub, with its failures put in plain words."""

import contextlib
import fnmatch
import logging
from collections.abc import Iterator
from pathlib import Path

import httpx
from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from ovbench.console import say
from ovbench.errors import InputError, summarize
from ovbench.machine import require_disk

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
_WEIGHT_FORMATS = ("*.safetensors", "pytorch_model*.bin")
_UNREACHABLE = (
    errors.LocalEntryNotFoundError,
    errors.HfHubHTTPError,
    errors.OfflineModeIsEnabled,
    httpx.HTTPError,
)

logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def fetch_description(repo: str) -> Path:
    """The snapshot folder, with the config and tokenizer but not yet the weights."""
    with _explained(repo), disable_progress_bars():
        config = Path(hf_hub_download(repo, "config.json"))
        snapshot_download(repo, allow_patterns=_SMALL_FILES, ignore_patterns=["*/*"])
    return config.parent


def fetch_weights(repo: str, folder: Path, download_bytes: int) -> None:
    """Complete the snapshot in `folder` with one format of its weights."""
    with _explained(repo):
        try:
            listed = HfApi().model_info(repo).siblings or []
        except _UNREACHABLE:
            if any(any(folder.glob(pattern)) for pattern in _WEIGHT_FORMATS):
                return
            raise
        names = [file.rfilename for file in listed if "/" not in file.rfilename]
        wanted = next((found for pattern in _WEIGHT_FORMATS if (found := fnmatch.filter(names, pattern))), [])
        missing = [name for name in wanted if not (folder / name).exists()]
        if missing:
            require_disk(
                Path(constants.HF_HUB_CACHE),
                download_bytes * len(missing) // len(wanted),
                f"Downloading {repo}",
            )
            say(f"Downloading the weights of {repo} ...")
        for name in missing:
            if Path(hf_hub_download(repo, name)).parent != folder:
                raise InputError(f"{repo} changed on the Hub during the download. Run the command again.")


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
            f"'{repo}' is neither a folder nor a model on the Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise InputError(f"{repo} has no config.json on the Hub. Name a transformers checkpoint.") from None
    except _UNREACHABLE as error:
        raise InputError(
            f"'{repo}' is not a folder, and the Hub did not deliver it: it is missing or gated, or the Hub "
            f"cannot be reached ({summarize(error.__cause__ or error)[:120]}). Check the name and the "
            "connection, run `hf auth login`, or give a checkpoint folder."
        ) from None
