"""A load before it is served: its requests, how many are in flight, and the flags that say so."""

import contextlib
import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from ovbench.artifacts.artifact import Artifact
from ovbench.engines.commands import Values
from ovbench.engines.serving.requests import requests_for
from ovbench.results.schema import Case, Note
from ovbench.results.slo import USUAL_SLO, Slo
from ovbench.system.console import counted
from ovbench.system.errors import Skipped
from ovbench.system.files import write_atomically
from ovbench.system.scratch import scratch_folder
from ovbench.text.chats import Chat
from ovbench.text.documents import split_column
from ovbench.text.prompts import load_prompts

_USUAL_BATCHED_TOKENS = 256
_FEWEST_ARRIVALS, _MOST_WARM_ARRIVALS = 4, 64


@dataclass(frozen=True)
class Demand:
    """What a load needs beyond its case."""

    prompts: str | None
    chat: Chat


class LoadPlan:
    requests = 1  # That its script counts.
    least_batched_tokens = _USUAL_BATCHED_TOKENS

    def __init__(self, case: Case, artifact: Artifact, demand: Demand, trust_remote_code: bool) -> None:
        self._work, self._artifact, self._demand, self._trusted = (
            case.work,
            artifact,
            demand,
            trust_remote_code,
        )
        # A search for the capacity changes it between sessions.
        self.users = case.work.users if isinstance(case.work.users, int) else None if case.work.rate else 1
        self.notes: list[Note] = []
        sizes = [(case.context or 0, case.new_tokens or 0)]
        if demand.prompts:
            if not (artifact.tokenizer and artifact.tokenizer.is_dir()):
                raise Skipped("--prompts needs its source's tokenizer. Give that source, with --gguf.")
            reading = (load_prompts(demand.prompts), case.new_tokens, demand.chat, trust_remote_code)
            self._asks, self.notes = requests_for(artifact.tokenizer, artifact.vocabulary, *reading)
            sizes = [(len(ask.prompt), ask.new_tokens) for ask in self._asks]
        self.lengths = list(map(sum, sizes))
        self.prompt_tokens, self.new_tokens = map(statistics.fmean, zip(*sizes, strict=True))

    def __str__(self) -> str:
        return counted(self.users, "user") if self.users else f"{self._work.rate:g} requests a second"

    @property
    def in_flight(self) -> int:
        """At a rate: twice as many as there would be if each took all the time that the SLO allows."""
        slo, usual = Slo.parse(self._work.slo or USUAL_SLO), Slo.parse(USUAL_SLO)
        first, later = (limit or default or 0 for limit, default in zip(slo, usual, strict=True))
        expected = math.ceil((self._work.rate or 0) * (first + later * self.new_tokens) / 1000)
        return self.users or min(2 * max(expected, _FEWEST_ARRIVALS), self.batched_tokens)

    @property
    def batched_tokens(self) -> int:
        return self._work.batched_tokens or max(self.least_batched_tokens, 2 * (self.users or 0))

    @contextlib.contextmanager
    def session_flags(self) -> Iterator[Values]:
        with scratch_folder() as private:  # Results are passed on, so the user's tokens stay out of them.
            if file := self._demand.prompts and private / "requests.json":
                write_atomically(file, json.dumps({"requests": self._asks}))
            yield {**self._flags(), "--prompts": str(file) if file else None}

    def script_flags(self) -> Values:
        """They name the file of prompts and its hash, and it is read again."""
        if not self._demand.prompts:
            return self._flags()
        path, column = split_column(self._demand.prompts)
        return {
            **self._flags(),
            "--variant": self._artifact.tokenizer,
            "--prompts-file": path,
            "--prompts-column": column,
            "--prompts-label": self._work.prompts,
            "--chat": self._demand.chat,
            "--trust-remote-code": self._trusted,
        }

    def _flags(self) -> Values:
        rate = self._work.rate
        return {
            "--vocabulary": self._artifact.vocabulary or 2,
            "--users": self.users,
            "--rate": str(rate) if rate else None,
            "--warm-up": min(self.in_flight // 2, _MOST_WARM_ARRIVALS) if rate else None,
            "--requests": self.requests,
            "--slo": self._work.slo,
            "--batched-tokens": self.batched_tokens,
            "--prefix-caching": self._work.prefix_caching,
        }
