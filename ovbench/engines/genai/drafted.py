"""A variant with a draft on its way to being timed. A trial picks the kind and the number of guesses."""

import math

from ovbench.artifacts.drafts import draft_name, open_draft, require_drafting
from ovbench.artifacts.ir import paged_token_bytes
from ovbench.artifacts.server.deployment import BLOCK_TOKENS
from ovbench.artifacts.server.drafts import AUTO, LOOKUP, OFF
from ovbench.engines.commands import Command, Script, Values
from ovbench.engines.genai.drafting import Draft, choose
from ovbench.engines.genai.setup import NAME, ServingSetup
from ovbench.results.schema import AUTO_USERS
from ovbench.system.console import status
from ovbench.system.errors import Skipped

_USUAL_SEQUENCES, _MOST_SEQUENCES = 4, 16  # In a trial, where the load does not say, and where it is large.


class DraftedSetup(ServingSetup):
    _drafts: list[Draft]
    _draft: Draft | None = None
    _guesses: int | None

    def prepare(self) -> None:
        super().prepare()
        runtime = self._case.runtime
        if runtime.draft_tokens and runtime.draft != AUTO:
            self._draft, self._guesses = self._drafts[0], runtime.draft_tokens
        else:
            gains = {draft: self._try(draft) for draft in self._drafts}
            self._draft, self._guesses, note = choose(gains, may_refuse=runtime.draft == AUTO)
            self._note(note, "method")
        self.findings.correct(draft=self._draft.name if self._draft else OFF, draft_tokens=self._guesses)
        self.findings.executed.draft_path = (
            str(self._draft.variant) if self._draft and self._draft.variant else None
        )

    def memory_needed(self) -> int:
        tokens, cache = self.cache_tokens(), self._case.kv_dtype
        return super().memory_needed() + sum(
            small.audit.weight_bytes + int(tokens * paged_token_bytes(small.ir.cached_values, cache))
            for small in self.job.artifact.drafts
        )

    def script(self) -> Script:
        script, folder = super().script(), self._draft and self._draft.variant
        drafts = [small for small in self.job.artifact.drafts if small.folder == folder]
        return Script(script.program, script.commands, [*script.variants, *drafts])

    def _plan(self) -> None:
        super()._plan()
        require_drafting(self._graph_set)
        if self._case.work.cache_size or self._case.work.rate:
            raise Skipped(
                "A draft needs room for every request. Leave out --cache-size, and give --users for --rate."
            )
        asked, self._guesses = self._case.runtime.draft, self._case.runtime.draft_tokens
        self._drafts = [Draft(LOOKUP)] * (asked in (LOOKUP, AUTO)) + [
            Draft(draft_name(small), open_draft(small, self._graph_set).graph("stateful").xml, small.folder)
            for small in self.job.artifact.drafts
            if asked in (draft_name(small), AUTO)
        ]

    def _try(self, draft: Draft) -> dict[int, float]:
        status(f"Trying how many tokens {draft.name} should guess for {self._variant.name} ...")
        load, self._draft = self.load, draft
        is_fixed = load.users and self._case.work.users != AUTO_USERS and not load.has_people
        sequences = min(load.users or 1, _MOST_SEQUENCES) if is_fixed else _USUAL_SEQUENCES
        blocks = 4 * (sequences + 1) * (1 + math.ceil(max(load.lengths) / BLOCK_TOKENS))
        with load.session_flags() as flags:
            trial = {
                **flags,
                "--users": sequences,
                "--try-guesses": True,
                **self._drafting(),
                "--cache-blocks": blocks,
            }
            with self._start(NAME, self._command(trial)) as session:
                return dict(session.worker.call("report"))

    @property
    def _cache_blocks(self) -> int:
        """Every request must have all its room, with its guesses."""
        each = 2 + math.ceil(max(self.load.lengths) / BLOCK_TOKENS)
        return max(super()._cache_blocks, self.load.in_flight * each)

    def _serving(self, of_load: Values) -> Command:
        return super()._serving({**of_load, **self._drafting()})

    def _drafting(self) -> Values:
        if not (draft := self._draft):
            return {}
        kind = (
            {"--draft-model": draft.graph, "--draft-variant": draft.variant}
            if draft.graph
            else {"--draft": LOOKUP}
        )
        return {**kind, "--draft-tokens": self._guesses}
