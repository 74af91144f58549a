"""The session of a load, on any engine's server."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ovbench.engines.looping import random_prompt
from ovbench.engines.serving.answering import Answering
from ovbench.engines.serving.conversations import TokenTurn, conversations_of, without_trial
from ovbench.engines.serving.requests import Reading, requests_for
from ovbench.engines.serving.traffic import Ask, Crowd, Event, Server, Traffic, poisson_arrivals
from ovbench.engines.sessions import Call, Timed
from ovbench.results.schema import Kind, Round
from ovbench.results.serving import Load
from ovbench.system import memory
from ovbench.system.errors import InputError
from ovbench.system.files import read_json_object
from ovbench.text.prompts import Prompts, load_prompts

_DRAIN_SECONDS = 0.25


class LoadSession(Traffic):
    def __init__(self, server: Server, ask: Callable[[int], Ask], arguments: Namespace) -> None:
        arrivals = poisson_arrivals(arguments.rate) if arguments.rate else None
        super().__init__(server, ask, Crowd(arguments.users, arrivals, arguments.think_time))
        self._arguments, self._is_warm, self.ends = arguments, False, arguments.ends

    def ready(self) -> int:
        return 1

    def run(self, call: Call, count: int) -> Timed:
        if call is Call.DRAIN:
            is_drained = self.drain(_DRAIN_SECONDS)
            return Timed(answered=len(self._ended), is_settled=is_drained, keeps_slo=self._keeps_slo())
        if not self._is_warm:  # Not while loading, which may share the CPUs.
            self.warm(self._arguments.warm_up)
            self._is_warm = True
        requests, seconds, has_throughput = self.time_slice(count)
        return Timed(
            requests=requests, seconds=seconds, is_settled=has_throughput, keeps_slo=self._keeps_slo()
        )

    def report(self) -> dict[str, Any]:
        return {"served": self.served()}

    def one_round(self, *_: object) -> dict[str, Any]:
        """What a script prints."""
        count = self._arguments.requests
        while not self.run(Call.REQUEST, count).is_settled:
            count = 1
        self.drain()
        self._server.cancel_all()
        return self._load().figures()

    def _load(self) -> Load:
        return Load(self._crowd.users, [Round(phases={}, served=self.served())], self._arguments.slo)

    def _keeps_slo(self) -> bool | None:
        return self._load().verdict if self._arguments.slo and not self._arguments.rate else None


class OnePassLate:
    """A user's next request reaches a real server when the pass for the others has begun."""

    def __init__(self, server: Server) -> None:
        self._server, self._coming, self._running = server, list[tuple[int, Ask]](), 0

    def add(self, request: int, ask: Ask) -> None:
        self._coming.append((request, ask))

    def step(self) -> list[Event]:
        if not self._running:
            self._arrive()
        events = self._server.step()
        self._running -= sum(event.has_ended for event in events)
        self._arrive()
        return events

    def cancel_all(self) -> None:
        self._server.cancel_all()

    def _arrive(self) -> None:
        for coming in self._coming:
            self._server.add(*coming)
        self._running, self._coming = self._running + len(self._coming), []


class WarmLoad(LoadSession):
    """Of a model in this process."""

    def __init__(self, server: Server, arguments: Namespace, describe: Callable[[], dict[str, Any]]) -> None:
        is_at_once = arguments.users and not arguments.think_time
        super().__init__(OnePassLate(server) if is_at_once else server, asks_of(arguments), arguments)
        self.pass_tokens, self._describe = arguments.batched_tokens, describe

    def report(self) -> dict[str, Any]:
        return super().report() | self._describe()

    def idle_mb(self, reads_all: bool) -> float:
        return memory.idle_mb(self._short_pass, reads_all)

    def _short_pass(self) -> None:
        self._send(self._now, Ask([0], 1))
        self._step()


def session_on(
    server: Server, arguments: Namespace, describe: Callable[[], dict[str, Any]]
) -> WarmLoad | Answering:
    if arguments.workload is Kind.LOAD:
        return WarmLoad(server, arguments, describe)
    return Answering(server, asks_of(arguments), arguments.users, describe)


def measured_prompts(arguments: Namespace) -> Prompts:
    """The file that a script names."""
    column = arguments.prompts_column
    prompts = load_prompts(f"{arguments.prompts_file}{f'#{column}' * bool(column)}")
    if prompts.label != arguments.prompts_label:
        raise InputError(f"{arguments.prompts_file} has changed since it was measured. Measure it again.")
    return prompts


def asks_of(arguments: Namespace, *, for_trial: bool = False) -> Callable[[int], Ask]:
    if arguments.prompts:
        turns = [TokenTurn(*turn) for turn in read_json_object(arguments.prompts)["requests"]]
    elif arguments.prompts_file:
        by_turns = arguments.think_time is not None
        reading = Reading(arguments.new_tokens, arguments.chat, by_turns, arguments.trust_remote_code)
        turns = requests_for(
            arguments.variant, arguments.vocabulary, measured_prompts(arguments), reading
        ).turns
    else:
        size = (arguments.vocabulary, 1, arguments.context)
        return lambda index: Ask(random_prompt(*size, index)[0].tolist(), arguments.new_tokens)
    if arguments.ends:  # That is where drafts are compared, and their trial has prompts of its own.
        timed, tried = without_trial(turns)
        return (
            conversations_of(tried, vocabulary=None)
            if for_trial
            else _from(
                arguments.first_prompt,
                conversations_of(timed, arguments.vocabulary if arguments.prefix_caching else None),
            )
        )
    return conversations_of(turns, arguments.vocabulary)


def _from(first: int, ask: Callable[[int], Ask]) -> Callable[[int], Ask]:
    return lambda index: ask(first + index)
