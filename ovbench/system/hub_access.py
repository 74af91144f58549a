"""Requests to the Hugging Face Hub. One that is down costs a bounded wait, and is named as the cause."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import filelock
import httpx
from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars

from ovbench.system.errors import Cause, InputError, summarize

TIMEOUT_SECONDS = 10
_PAUSES = (1, 2)  # Before the second and third try.
UNREACHABLE = (
    errors.LocalEntryNotFoundError,
    errors.HfHubHTTPError,
    errors.OfflineModeIsEnabled,
    httpx.HTTPError,
)

_Answer = TypeVar("_Answer")

logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def patiently(request: Callable[[], _Answer]) -> _Answer:
    """Tries again where the Hub was busy or silent."""
    for pause in _PAUSES:
        try:
            return request()
        except UNREACHABLE as error:
            if not _is_outage(error):
                raise
        time.sleep(pause)
    return request()


def newest_file(repo: str, name: str, revision: str | None = None, kind: str = "model") -> Path:
    """Or the cached one, where the Hub does not answer. The library alone would wait for minutes."""
    cached = try_to_load_from_cache(repo, name, revision=revision, repo_type=kind)

    def ask() -> object:
        url = hf_hub_url(repo, name, revision=revision, repo_type=kind)
        return get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)

    try:
        ask() if isinstance(cached, str) else patiently(ask)
        with disable_progress_bars():
            return Path(hf_hub_download(repo, name, revision=revision, repo_type=kind))
    except UNREACHABLE:
        if isinstance(cached, str):
            return Path(cached)
        raise


def fetch_dataset_file(repo: str, name: str) -> Path | None:
    with contextlib.suppress(*UNREACHABLE):
        return newest_file(repo, name, kind="dataset")
    return None


def remove_dead_downloads(snapshot: Path) -> None:
    """A killed download leaves a file that no later one resumes. A live one holds the library's lock."""
    repo = snapshot.parents[1]
    for path in repo.glob("blobs/*.incomplete"):
        if match := re.fullmatch(r"(\w+)\.[0-9a-f]{8}\.incomplete", path.name):
            lock = filelock.FileLock(repo.parent / ".locks" / repo.name / f"{match[1]}.lock", timeout=0)
            with contextlib.suppress(OSError), lock:
                path.unlink()


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, errors.HfHubHTTPError | httpx.HTTPStatusError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, httpx.TransportError) or bool(error.__cause__ and _is_outage(error.__cause__))


@contextlib.contextmanager
def explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`.",
            Cause.NO_ACCESS,
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"'{repo}' is neither a folder nor a model on the Hub. "
            "Check the spelling; for a private model, run `hf auth login`.",
            Cause.NO_ACCESS,
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repo} has no such revision. Its page on the Hub lists its branches.") from None
    except errors.RemoteEntryNotFoundError:
        raise InputError(
            f"{repo} has no config.json on the Hub. Name a transformers checkpoint, or a local GGUF file."
        ) from None
    except UNREACHABLE as error:
        if _is_outage(error) or isinstance(error, errors.OfflineModeIsEnabled):
            raise InputError(
                f"The Hub did not deliver {repo}: it is busy, down or cannot be reached "
                f"({summarize(error.__cause__ or error)[:120]}). "
                "Try again later, or give a checkpoint folder. What was downloaded is kept.",
                Cause.NO_ACCESS,
            ) from None
        raise InputError(
            f"'{repo}' is not a folder, and the Hub did not deliver it: it may be missing or gated "
            f"({summarize(error.__cause__ or error)[:120]}). "
            "Check the name, run `hf auth login`, or give a checkpoint folder.",
            Cause.NO_ACCESS,
        ) from None
