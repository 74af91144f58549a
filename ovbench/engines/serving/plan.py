"""A load before it is served: its requests, how many are in flight, and the flags that say so."""

import contextlib
import json
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.artifacts.artifact import Artifact
from ovbench.engines.commands import Values
from ovbench.engines.serving.requests import Reading, requests_for
from ovbench.models.attention import reuses_prefixes
from ovbench.results.schema import Case, Kind, Note
from ovbench.results.slo import USUAL_SLO, Slo
from ovbench.system.console import counted
from ovbench.system.errors import Skipped
from ovbench.system.files import write_atomically
from ovbench.system.model_files import ending_tokens
from ovbench.system.scratch import scratch_folder
from ovbench.text.chats import Chat
from ovbench.text.documents import split_column
from ovbench.text.prompts import load_prompts

_USUAL_BATCHED_TOKENS = 256
_PROMPTS_OF_A_ROUND = 4
_FEWEST_ARRIVALS, _MOST_WARM_ARRIVALS = 4, 64


@dataclass(frozen=True)
class Demand:
    """What a load needs beyond its case."""

    prompts: str | None
    chat: Chat
    ends_naturally: bool = False  # Text past an answer's end would flatter a draft, or wrong it.


class LoadPlan:
    requests = 1  # That its script counts.
    least_batched_tokens = _USUAL_BATCHED_TOKENS

    def __init__(self, case: Case, artifact: Artifact, demand: Demand, trust_remote_code: bool) -> None:
        self._work, self._artifact, self._demand = case.work, artifact, demand
        # A search for the capacity changes it between sessions.
        self.users = case.work.users if isinstance(case.work.users, int) else None if case.work.rate else 1
        self._is_generation = case.kind is Kind.GENERATION
        if self._is_generation:
            self.users = case.batch
        self._ends, self._rounds = list[int](), 0
        self.has_people = case.work.think_time is not None
        self.reading = Reading(case.new_tokens, demand.chat, self.has_people, trust_remote_code)
        # As the export's server does. Random prompts have nothing to share.
        shares = self.has_people and bool(demand.prompts) and reuses_prefixes(artifact.config)
        self.prefix_caching = bool(case.work.prefix_caching or shares)
        self.notes: list[Note] = []
        self.take_sizes([(case.context or 0, case.new_tokens or 0)])

    def read_prompts(self) -> None:
        """With the artifact's tokenizer."""
        artifact = self._artifact
        if not self._demand.prompts:
            return
        if not (artifact.tokenizer and artifact.tokenizer.is_dir()):
            raise Skipped("--prompts needs its source's tokenizer. Give that source, with --gguf.")
        prompts = load_prompts(self._demand.prompts)
        self._turns, self.notes = requests_for(artifact.tokenizer, artifact.vocabulary, prompts, self.reading)
        self.take_sizes([(len(turn.prompt), turn.new_tokens) for turn in self._turns])
        if self._demand.ends_naturally:
            self._ends = sorted(ending_tokens(artifact.tokenizer)) or [artifact.vocabulary or 0]
        if self.prefix_caching:
            self.openings = Counter(tuple(turn.prompt[: turn.opening]) for turn in self._turns)

    def take_sizes(self, sizes: Sequence[tuple[int, int]]) -> None:
        """Of each request's prompt and answer."""
        self.lengths, self.openings = list(map(sum, sizes)), Counter[tuple[int, ...]]()
        self.prompt_tokens, self.new_tokens = map(statistics.fmean, zip(*sizes, strict=True))

    def __str__(self) -> str:
        return counted(self.users, "user") if self.users else f"{self._work.rate:g} requests a second"

    @property
    def is_regular(self) -> bool:
        """Whether every wave of its requests is like every other."""
        return bool(self.users) and not (self.has_people or self._demand.prompts)

    @property
    def wave(self) -> int:
        """So many requests in a row have their due share of prompts."""
        return 1 if self.has_people else self.users or 1

    def cached_tokens(self) -> float:
        """What its users hold in a cache that keeps each system prompt once."""
        count = len(self.lengths)
        own = (sum(self.lengths) - sum(len(tokens) * uses for tokens, uses in self.openings.items())) / count
        shared = (
            len(tokens) * min(1, self.in_flight * uses / count) for tokens, uses in self.openings.items()
        )
        return self.in_flight * own + sum(shared)

    @property
    def in_flight(self) -> int:
        """At a rate: twice as many as there would be if each took all the time that the SLO allows."""
        slo, usual = Slo.parse(self._work.slo or USUAL_SLO), Slo.parse(USUAL_SLO)
        first, later = (limit or default or 0 for limit, default in zip(slo, usual, strict=True))
        expected = math.ceil((self._work.rate or 0) * (first + later * self.new_tokens) / 1000)
        return self.users or min(2 * max(expected, _FEWEST_ARRIVALS), self.batched_tokens)

    @property
    def batched_tokens(self) -> int:
        return self._work.batched_tokens or max(self.least_batched_tokens, 2 * self.wave)

    @contextlib.contextmanager
    def session_flags(self) -> Iterator[Values]:
        with scratch_folder() as private:  # Results are passed on, so the user's tokens stay out of them.
            if file := self._demand.prompts and private / "requests.json":
                write_atomically(file, json.dumps({"requests": self._turns}))
            yield {**self._flags(), "--prompts": str(file) if file else None}

    def next_round(self) -> Values:
        """A generation goes on with other prompts each time that it is loaded."""
        self._rounds += 1
        return {"--first-prompt": _PROMPTS_OF_A_ROUND * (self._rounds - 1) if self._is_generation else None}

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
            "--trust-remote-code": self.reading.trust_remote_code,
        }

    def _flags(self) -> Values:
        rate = self._work.rate
        return {
            "--vocabulary": self._artifact.vocabulary or 2,
            "--users": self.users,
            "--rate": str(rate) if rate else None,
            "--think-time": str(self._work.think_time) if self.has_people else None,
            "--warm-up": min(self.in_flight // 2, _MOST_WARM_ARRIVALS) if rate or self.has_people else None,
            "--requests": self.requests,
            "--ends": ",".join(map(str, self._ends)) or None,
            "--slo": self._work.slo,
            "--batched-tokens": self.batched_tokens,
            "--prefix-caching": self.prefix_caching,
        }
