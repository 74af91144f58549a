"""The session of a load, on any engine's server."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ovbench.engines.looping import random_prompt
from ovbench.engines.serving.requests import requests_for
from ovbench.engines.serving.traffic import Ask, Server, Traffic, poisson_arrivals
from ovbench.engines.sessions import Call, Timed
from ovbench.results.schema import Round
from ovbench.results.serving import Load
from ovbench.system import memory
from ovbench.system.errors import InputError
from ovbench.system.files import read_json_object
from ovbench.text.prompts import load_prompts

_DRAIN_SECONDS = 0.5


class WarmLoad(Traffic):
    def __init__(self, server: Server, arguments: Namespace, describe: Callable[[], dict[str, Any]]) -> None:
        arrivals = poisson_arrivals(arguments.rate) if arguments.rate else None
        super().__init__(server, _asks(arguments), arguments.users, arrivals)
        self._arguments, self._describe = arguments, describe
        self.warm(arguments.warm_up)

    def ready(self) -> int:
        return 1

    def run(self, call: Call, count: int) -> Timed:
        if call is Call.DRAIN:
            return Timed(is_settled=self.drain(_DRAIN_SECONDS))
        requests, seconds, has_throughput = self.time_slice(count)
        return Timed(requests=requests, seconds=seconds, is_settled=has_throughput)

    def report(self) -> dict[str, Any]:
        return {"served": self.served()} | self._describe()

    def idle_mb(self, reads_all: bool) -> float:
        return memory.idle_mb(self._short_pass, reads_all)

    def one_round(self, *_: object) -> dict[str, Any]:
        """What a script prints."""
        count = self._arguments.requests
        while not self.run(Call.REQUEST, count).is_settled:
            count = 1
        self.drain()
        self._server.cancel_all()
        return Load(self._users, [Round(phases={}, served=self.served())], self._arguments.slo).figures()

    def _short_pass(self) -> None:
        self._send(self._now, Ask([0], 1))
        self._step()


def _asks(arguments: Namespace) -> Callable[[int], Ask]:
    if arguments.prompts:
        asks = [Ask(*ask) for ask in read_json_object(arguments.prompts)["requests"]]
    elif arguments.prompts_file:
        asks = _read(arguments)
    else:
        size = (arguments.vocabulary, 1, arguments.context)
        return lambda index: Ask(random_prompt(*size, index)[0].tolist(), arguments.new_tokens)
    return lambda index: asks[index % len(asks)]


def _read(arguments: Namespace) -> list[Ask]:
    column = arguments.prompts_column
    prompts = load_prompts(f"{arguments.prompts_file}{f'#{column}' * bool(column)}")
    if prompts.label != arguments.prompts_label:
        raise InputError(f"{arguments.prompts_file} has changed since it was measured. Measure it again.")
    reading = (prompts, arguments.new_tokens, arguments.chat, arguments.trust_remote_code)
    return requests_for(arguments.variant, arguments.vocabulary, *reading).asks
