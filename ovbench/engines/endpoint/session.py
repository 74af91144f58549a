"""A load on a server that goes on in real time. Each time slice is a burst, and then the server is idle."""

import asyncio
import queue
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import Future

from ovbench.engines.endpoint.client import Client, Failed
from ovbench.engines.endpoint.dialect import CHAT, COMPLETIONS, Dialect, find_dialect
from ovbench.engines.endpoint.requests import chat_requests, random_requests
from ovbench.engines.serving.session import LoadSession, measured_prompts
from ovbench.engines.serving.traffic import Ask, Event
from ovbench.engines.sessions import Call, Timed
from ovbench.system.processes import require_time

_LONGEST_WAIT = 0.5  # Between two looks at the time limit.
_PAUSE_AFTER_A_FAILURE = 0.25  # Or a user would spend all the requests on refusals in a moment.


class _Streams:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._events = dialect, queue.SimpleQueue[Event]()
        self._running: dict[int, Future[None]] = {}

    def add(self, request: int, ask: Ask) -> None:
        self._running[request] = self._dialect.client.start(self._stream(request, ask))

    def step(self, seconds: float = _LONGEST_WAIT) -> list[Event]:
        require_time()
        try:
            event = self._events.get(timeout=max(0, min(seconds, _LONGEST_WAIT)))
        except queue.Empty:
            for future in [future for future in self._running.values() if future.done()]:
                future.result()  # A fault of ovbench's own must not look like a silent server.
            return []
        if event.has_ended:
            del self._running[event.request]
        return [event]

    def cancel_all(self) -> None:
        for future in self._running.values():
            future.cancel()

    async def _stream(self, request: int, ask: Ask) -> None:
        dialect, put = self._dialect, self._events.put
        try:
            streamed = await dialect.client.stream(
                dialect.route,
                dialect.body(ask.prompt, ask.new_tokens),
                lambda: put(Event(request, (), has_begun=True)),
            )
            prompt_tokens, tokens = dialect.counts(ask.prompt, streamed)
        except Failed as failure:
            await asyncio.sleep(_PAUSE_AFTER_A_FAILURE)
            put(Event(request, (), True, str(failure), prompt_tokens=0))
        else:
            put(Event(request, range(tokens), True, None, streamed.text, prompt_tokens))


class EndpointLoad(LoadSession):
    worker = None

    def __init__(self, client: Client, arguments: Namespace) -> None:
        self.dialect = find_dialect(client, arguments.served_model, arguments.tokenizer, _routes(arguments))
        self._streams = _Streams(self.dialect)
        super().__init__(self._streams, _asks(self.dialect, arguments), arguments)

    def run(self, call: Call, count: int) -> Timed:
        if call is Call.DRAIN:
            return Timed(keeps_slo=self._keeps_slo())
        self._is_warm = False
        timed = super().run(call, count)
        self.drain()
        self.rest()  # A server may go on with a request that was given up, and slow the next in turn.
        timed.is_settled, timed.keeps_slo = True, self._keeps_slo()
        return timed

    def _events(self, seconds_to_next_arrival: float) -> list[Event]:
        return self._streams.step(seconds_to_next_arrival)


def _routes(arguments: Namespace) -> tuple[str, ...]:
    """Random words go without a template, as they do to the other engines."""
    usual = (CHAT, COMPLETIONS) if arguments.prompts_file else (COMPLETIONS, CHAT)
    return {"on": (CHAT,), "off": (COMPLETIONS,)}.get(arguments.chat, usual)


def _asks(dialect: Dialect, arguments: Namespace) -> Callable[[int], Ask]:
    if not arguments.prompts_file:
        return random_requests(dialect, arguments.context, arguments.new_tokens)
    chats = measured_prompts(arguments).to_serve(by_turns=arguments.think_time is not None)
    return chat_requests(dialect, chats, arguments.new_tokens)
