"""The server's end of a process that generates. One that has died is started again."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any, Literal

from .deployment import Deployment
from .grammar import Grammar

_LONGEST_LINE = 1 << 24


class Failed(Exception):
    pass


class Worker:
    def __init__(self, role: Literal["model", "grammars"], folder: Path, deployment: Deployment) -> None:
        self._arguments = (role, str(folder), json.dumps(dataclasses.asdict(deployment)))
        self._numbers, self._starting = itertools.count(), asyncio.Lock()
        self._waiting: dict[int, asyncio.Queue[list[Any]]] = {}
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        """Unless it runs. A client that leaves meanwhile does not end the loading."""
        if not self._process:
            await asyncio.shield(self._start())

    async def stop(self) -> None:
        if process := self._process:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await self._reading

    async def generate(
        self, prompt: list[int], settings: dict[str, Any], grammar: Grammar | None = None
    ) -> AsyncGenerator[list[int], None]:
        """Closing it frees the request's place."""
        await self.start()
        number, has_ended = next(self._numbers), False
        events = self._waiting[number] = asyncio.Queue()
        try:
            self._send({"id": number, "prompt": prompt, "settings": settings, "grammar": grammar})
            while not has_ended:
                tokens, has_ended, error = await events.get()
                if error:
                    raise Failed(error)
                yield tokens
        finally:
            del self._waiting[number]
            if not has_ended:
                self._send(number)

    def _send(self, order: object) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(json.dumps(order).encode() + b"\n")

    async def _start(self) -> None:
        async with self._starting:
            if self._process:
                return
            root = str(Path(__file__).parents[__name__.count(".")])
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.generator", *self._arguments),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                # What GenAI says of a schema quotes it.
                stderr=None if self._arguments[0] == "model" else asyncio.subprocess.DEVNULL,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(filter(None, [root, os.getenv("PYTHONPATH")]))},
                limit=_LONGEST_LINE,
            )
            assert process.stdout
            if not await process.stdout.readline():
                raise Failed(
                    f"The process that was to load the model ended with status {await process.wait()}."
                )
            self._process, self._reading = process, asyncio.create_task(self._read(process))

    async def _read(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        with contextlib.suppress(ValueError):  # Its last line may be cut.
            async for line in process.stdout:
                for number, *event in json.loads(line):
                    if number in self._waiting:
                        self._waiting[number].put_nowait(event)
        self._process = None
        for events in self._waiting.values():
            events.put_nowait([[], True, "The process that generates has ended."])
        await process.wait()
