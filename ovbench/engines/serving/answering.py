"""The session of a generation on real prompts, on any engine's server. A pass may give several tokens."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ovbench.engines.looping import wall_clock
from ovbench.engines.serving.traffic import Ask, Event, Server
from ovbench.engines.sessions import Call, Timed
from ovbench.system import memory
from ovbench.system.errors import OvbenchError

_TOKENS_OF_A_ROUND = 256  # Guesses come in runs, so a mean needs several answers.
_MOST_EMPTY_ANSWERS = 256
_numbers = itertools.count()


class Answering:
    """`sequences` requests are always under way. A pass in which one reads its prompt times no token."""

    worker = None

    def __init__(
        self,
        server: Server,
        ask: Callable[[int], Ask],
        sequences: int,
        describe: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self._server, self._sequences, self._describe = server, sequences, describe
        self._asks, self._prompts = (map(ask, itertools.count()) for _ in range(2))
        self._costs = deque[
            tuple[float, float]
        ]()  # Of each token: its part of a pass's time, and of the pass.
        self._has_begun: dict[int, bool] = {}
        self._tokens = min(_TOKENS_OF_A_ROUND, 4 * ask(0).new_tokens)
        server.cancel_all()
        self.warming_ms = wall_clock(lambda: self._decode(1))

    def ready(self) -> int:
        return self._tokens

    def run(self, call: Call, count: int) -> Timed:
        if call is Call.TOKEN:
            return self._decode(count)
        return Timed([self._prefill() for _ in range(count)])

    def report(self) -> dict[str, Any]:
        return self._describe()

    def idle_mb(self, reads_all: bool) -> float:
        self._costs.clear()
        return memory.idle_mb(lambda: self._decode(1), reads_all)

    def one_round(self, *_: object) -> dict[str, Any]:
        """What a script prints."""
        decoded, prompts = self._decode(self._tokens), self.run(Call.PROMPT, 2)
        decode = decoded.samples(self._sequences, statistics.fmean)
        decode.latencies_ms = [statistics.fmean(decode.latencies_ms)]
        return {"phases": {"prefill": prompts.samples(0, statistics.median), "decode": decode}}

    def _decode(self, count: int) -> Timed:
        """So many tokens for each sequence."""
        empty = 0
        while len(self._costs) < count * self._sequences:
            while len(self._has_begun) < self._sequences:
                self._add(next(self._asks))
            is_decoding, started = all(self._has_begun.values()), time.perf_counter()
            events = self._step()
            spent, tokens = 1000 * (time.perf_counter() - started), sum(len(event.tokens) for event in events)
            if is_decoding and tokens:
                self._costs += [(spent / tokens, 1 / tokens)] * tokens
            elif (
                empty := empty + sum(event.has_ended for event in events)
            ) > _MOST_EMPTY_ANSWERS * self._sequences * count:
                raise OvbenchError("Its answers end at once, so no token can be timed. Give other --prompts.")
        costs = [[self._costs.popleft() for _ in range(self._sequences)] for _ in range(count)]
        return Timed(
            [sum(spent for spent, _ in token) for token in costs],
            model_passes=sum(share for token in costs for _, share in token),
        )

    def _prefill(self) -> float:
        self._server.cancel_all()
        self._has_begun.clear()
        started = time.perf_counter()
        for ask in itertools.islice(self._prompts, self._sequences):
            self._add(Ask(ask.prompt, 1))
        while self._has_begun:
            self._step()
        return 1000 * (time.perf_counter() - started)

    def _add(self, ask: Ask) -> None:
        self._has_begun[number := next(_numbers)] = False
        self._server.add(number, ask)

    def _step(self) -> list[Event]:
        for event in (events := self._server.step()):
            if event.failure:
                raise OvbenchError(event.failure)
            self._has_begun[event.request] = True
            if event.has_ended:
                del self._has_begun[event.request]
        return events
