"""Requests to one server. No proxy and no redirect is followed, so the key goes nowhere else."""

import asyncio
import json
import os
import re
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Self, TypeVar

import aiohttp

from ovbench.system.errors import InputError

KEY_VARIABLE = "OVBENCH_API_KEY"
_MOST_BYTES = 1 << 20  # Of a line, and of a reply that is no stream.
_PIECES = ("content", "reasoning_content", "reasoning")
_Result = TypeVar("_Result")


class Failed(Exception):
    """Its message is ovbench's own. What the server said may quote the prompt, so that stands apart."""

    def __init__(self, message: str, status: int | None = None, said: str = "") -> None:
        super().__init__(message)
        self.status, self.said = status, said


@dataclass
class Streamed:
    text: str = ""
    usage: dict[str, int] = field(default_factory=dict)


class Client:
    """Its requests run in a thread of their own."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout, self._key = url, timeout, os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has characters that a header cannot hold. Set it again.")

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._session = self.start(self._open()).result()
        return self

    def __exit__(self, *_: object) -> None:
        self.start(self._close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def models(self) -> list[str]:
        async def read(response: aiohttp.ClientResponse) -> list[str]:
            return [str(model["id"]) for model in json.loads(await _beginning(response))["data"]]

        return await self._request("GET", "models", None, read)

    async def stream(
        self, route: str, body: dict[str, Any], has_begun: Callable[[], object] = lambda: None
    ) -> Streamed:
        async def read(response: aiohttp.ClientResponse) -> Streamed:
            streamed, is_whole = Streamed(), False
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                if (data := line[5:].strip()) == b"[DONE]":
                    is_whole = True
                elif (chunk := json.loads(data or b"{}")).get("error"):
                    raise Failed("The server sent an error within its answer.", said=self._said(data))
                else:
                    streamed.usage = _usage_in(chunk) or streamed.usage
                    for choice in chunk.get("choices") or ():
                        if (piece := _text_in(choice)) and not streamed.text:
                            has_begun()
                        streamed.text += piece
                        is_whole |= bool(choice.get("finish_reason"))
            if not is_whole:
                raise Failed("The answer was no whole stream of events.")
            return streamed

        return await self._request("POST", route, body | {"stream": True}, read)

    async def _request(
        self,
        method: str,
        route: str,
        body: dict[str, Any] | None,
        read: Callable[[aiohttp.ClientResponse], Coroutine[Any, Any, _Result]],
    ) -> _Result:
        try:
            async with self._session.request(
                method, f"{self.url}/{route}", json=body, allow_redirects=False
            ) as response:
                if response.status != HTTPStatus.OK:
                    raise Failed(
                        _named(response.status), response.status, self._said(await _beginning(response))
                    )
                return await read(response)
        except TimeoutError:
            raise Failed(f"It timed out after {self._timeout:g} s.") from None
        except aiohttp.ClientConnectorError as error:
            raise Failed(
                f"No connection was made ({error.os_error.strerror or type(error).__name__})."
            ) from None
        except aiohttp.ClientError:
            raise Failed("The connection broke.") from None
        except (ValueError, LookupError, TypeError, AttributeError, aiohttp.http.HttpProcessingError):
            raise Failed("The reply was not in OpenAI's form.") from None

    def _said(self, body: bytes) -> str:
        text = body.decode(errors="replace")
        return re.sub(r"[\s\x00-\x1f]+", " ", text.replace(self._key, "***") if self._key else text)[:300]

    async def _open(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # Servers close theirs after 5 s.
            timeout=aiohttp.ClientTimeout(total=self._timeout, ceil_threshold=self._timeout + 1),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            read_bufsize=_MOST_BYTES // 2,
        )

    async def _close(self) -> None:
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._session.close()


async def _beginning(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_MOST_BYTES)
    except asyncio.IncompleteReadError as whole:
        return whole.partial


def _named(status: int) -> str:
    phrase = {known.value: f" ({known.phrase})" for known in HTTPStatus}.get(status, "")
    return (
        f"The server answered {status}{phrase}{', a redirect, which is not followed' * (status // 100 == 3)}."
    )


def _usage_in(chunk: dict[str, Any]) -> dict[str, int]:
    usage = chunk.get("usage") or {}
    counts = {key: usage.get(key) for key in ("prompt_tokens", "completion_tokens")}
    return {key: count for key, count in counts.items() if isinstance(count, int) and count >= 0}


def _text_in(choice: dict[str, Any]) -> str:
    delta = choice.get("delta") or {}
    calls = (call.get("function") or {} for call in delta.get("tool_calls") or ())
    of_calls = (call.get(key) for call in calls for key in ("name", "arguments"))
    return "".join(filter(None, [choice.get("text"), *map(delta.get, _PIECES), *of_calls]))
