"""Serves an export through OpenAI's API."""

import argparse
import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from .deployment import BLOCK_TOKENS, Deployment
from .drafts import AUTO, LOOKUP, OFF

if TYPE_CHECKING:
    from .model import Model

_LEAST_CACHE_TOKENS, _MOST_USUAL_CACHE_TOKENS, _MOST_SHARE_OF_MEMORY = 1 << 14, 1 << 15, 1 / 4


def main(
    arguments: Sequence[str] | None = None,
    folder: Path | None = None,
    read: Callable[[Path], Deployment] = Deployment.read,
) -> None:
    """Without `folder`, the arguments name it."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    parser = _parser(takes_folder=not folder)
    flags = parser.parse_args(arguments)
    deployment = _as_asked(read(folder := (folder or flags.folder).expanduser().resolve()), flags)
    if flags.draft != AUTO:
        deployment = _with_draft(deployment, folder, flags.draft, read, parser.error)
    if deployment.most_tokens < 2:
        parser.error(f"--cache-size {flags.cache_size} holds no request. Give more.")
    from .app import KEY_VARIABLE, is_loopback

    key = os.environ.pop(KEY_VARIABLE, "").strip()
    if not (key or is_loopback(flags.host)):
        parser.error(
            f"Others can reach --host {flags.host}. Set {KEY_VARIABLE} to the key that they must send."
        )
    try:
        family = socket.AF_INET6 if ":" in flags.host else socket.AF_INET
        listener = socket.create_server((flags.host, flags.port), family=family)
    except (OSError, OverflowError) as error:
        parser.error(
            f"It cannot listen on {flags.host}:{flags.port} ({error}). Give another --host or --port."
        )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or tokens would wait for each other.
    with listener:
        asyncio.run(_serve(folder, deployment, key, listener))


def _parser(*, takes_folder: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ovbench serve" if takes_folder else None, description=__doc__)
    if takes_folder:
        parser.add_argument("folder", type=Path, metavar="EXPORT", help="A folder of `ovbench export`.")
    parser.add_argument("--host", default="127.0.0.1", help="Any but 127.0.0.1 needs OVBENCH_API_KEY.")
    parser.add_argument("--port", type=int, default=8000, help="8000 unless you give it. 0 takes a free one.")
    parser.add_argument(
        "--served-model", metavar="NAME", help="What clients call it. By default, the export's name."
    )
    parser.add_argument(
        "--draft",
        default=AUTO,
        metavar="KIND",
        help="off, lookup or a small model's export. auto is the export's choice.",
    )
    for flag, kind, metavar, text in (
        ("--draft-tokens", int, "N", "Tokens to guess for each pass."),
        ("--max-requests", int, "N", "That may run or wait. Further ones get 429."),
        ("--cache-size", float, "GB", "The KV cache."),
        ("--batched-tokens", int, "N", "The most tokens in one pass."),
        ("--threads", int, "N", "By default, the cores of one socket."),
    ):
        parser.add_argument(flag, type=_positive(kind), metavar=metavar, help=text)
    return parser


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < 1 << 20:
            raise ValueError
        return value

    return positive_number


def with_cache(deployment: Deployment, gigabytes: float | None = None) -> Deployment:
    """By default it holds a long request, and no less than a load that was measured."""
    wished = max(
        _LEAST_CACHE_TOKENS, min(deployment.context_limit or 0, _MOST_USUAL_CACHE_TOKENS) + BLOCK_TOKENS
    )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    usual = max(
        deployment.cache_tokens or 0,
        min(wished, _MOST_SHARE_OF_MEMORY * memory / deployment.cache_token_bytes),
    )
    return replace(
        deployment,
        cache_tokens=max(1, int(gigabytes * 1e9 / deployment.cache_token_bytes if gigabytes else usual)),
    )


def _as_asked(deployment: Deployment, flags: argparse.Namespace) -> Deployment:
    return replace(
        with_cache(deployment, flags.cache_size),
        name=flags.served_model or deployment.name,
        properties=deployment.properties
        | ({"INFERENCE_NUM_THREADS": str(flags.threads)} if flags.threads else {}),
        batched_tokens=flags.batched_tokens or deployment.batched_tokens,
        max_requests=flags.max_requests or deployment.max_requests,
        draft_tokens=flags.draft_tokens or deployment.draft_tokens,
    )


def _with_draft(
    deployment: Deployment,
    folder: Path,
    draft: str,
    read: Callable[[Path], Deployment],
    refuse: Callable[[str], NoReturn],
) -> Deployment:
    if draft == OFF:
        return replace(deployment, draft=None)
    if not deployment.has_prefix_cache:
        refuse("GenAI cannot run this model with a draft. Use --draft off.")
    if draft == LOOKUP:
        return replace(deployment, draft=LOOKUP)
    if not (other := Path(draft).expanduser().resolve()).is_dir():
        refuse(f"--draft {draft}: give off, lookup, or the folder of a small model's export.")
    small, vocabularies = (
        read(other),
        ((place / "openvino_detokenizer.bin").read_bytes() for place in (folder, other)),
    )
    if len(set(vocabularies)) > 1 or not small.has_prefix_cache:
        refuse(f"{draft} cannot guess for this model. It needs the same tokenizer, and paged attention.")
    library = deployment.library or (small.library and str(other / small.library))
    return replace(deployment, draft=str(other / (small.graph_folder or "")), library=library)


async def _serve(folder: Path, deployment: Deployment, key: str, listener: socket.socket) -> None:
    import uvicorn

    from .app import make_app
    from .model import Model
    from .worker import Failed

    model = Model(folder, deployment)
    try:
        await model.worker.start()
    except Failed as error:
        sys.exit(f"error: {error} Install the versions in {folder / 'requirements.txt'}, or export it again.")
    server = uvicorn.Server(
        uvicorn.Config(make_app(model, key), log_level="warning", access_log=False, lifespan="off")
    )
    for ending in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once the requests have ended.
        signal.signal(ending, server.handle_exit)
    print(_greeting(model, listener), file=sys.stderr, flush=True)
    try:
        await server.serve([listener])
    finally:
        await model.stop()


def _greeting(model: "Model", listener: socket.socket) -> str:
    deployment, (host, port, *_) = model.deployment, listener.getsockname()
    states = deployment.max_requests * deployment.state_bytes
    size = ((deployment.cache_tokens or 0) * deployment.cache_token_bytes + states) / 1e9
    sentences = [
        f"Serving {deployment.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1",
        f"It takes {deployment.max_requests} requests at once, of {deployment.most_tokens:,} tokens each.",
        f"The cache takes up to {size:.2g} GB."
        if deployment.is_paged
        else "Paged attention cannot run this model, so requests run one at a time.",
    ]
    sentences += [f"Requests with a temperature of 0 guess {deployment.draft_tokens} tokens a pass."] * bool(
        deployment.draft
    )
    sentences += ["With its long rope, there is no prefix cache."] * bool(deployment.rope_switch)
    sentences += ["Its template has no tool calls in JSON, so a system prompt asks for them."] * (
        not model.chat.knows_tools
    )
    return "\n".join(sentences)
