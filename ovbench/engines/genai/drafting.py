"""The settings of speculative decoding, and the choice among its trials."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field

from ovbench.artifacts.server.drafts import AUTO, LOOKUP, OFF
from ovbench.system.settings import Flag, Settings, as_list

_KINDS = (OFF, LOOKUP, AUTO)
_LEAST_GAIN = 1.08  # A short trial may be that far off.


def _drafts(given: object) -> list[str]:
    return [str(name).lower() if str(name).lower() in _KINDS else str(name) for name in as_list(given)]


class DraftSettings(Settings):
    draft: Annotated[
        tuple[str, ...],
        BeforeValidator(_drafts),
        Flag(
            "KIND,...",
            "Guess tokens: off, lookup (in the prompt), a small model's TARGET, or auto for the best.",
            needs_owner="--draft",
        ),
    ] = ()
    draft_tokens: Annotated[
        Annotated[int, Field(ge=1, le=32)] | None,
        Flag(
            "N",
            "Tokens to guess for each pass.  [default: the best in a trial]",
            needs_owner="--draft-tokens",
        ),
    ] = None

    @property
    def is_drafting(self) -> bool:
        return bool(set(self.draft) - {OFF})

    @property
    def draft_models(self) -> list[str]:
        return [name for name in self.draft if name not in _KINDS]


class Draft(NamedTuple):
    name: str
    graph: Path | None = None  # Of a small model, with its variant's folder.
    variant: Path | None = None


class Choice(NamedTuple):
    draft: Draft | None
    tokens: int | None
    note: str


def choose(gains: Mapping[Draft, Mapping[int, float]], *, may_refuse: bool) -> Choice:
    """`gains` are by the number of guesses."""
    best = {draft: max(by_count.items(), key=lambda pair: pair[1]) for draft, by_count in gains.items()}
    tried = "; ".join(f"{draft.name} {gain:.2f}x at {count}" for draft, (count, gain) in best.items())
    winner = max(best, key=lambda draft: best[draft][1])
    note = f"A trial on other prompts gave each draft's best gain and number of guesses: {tried}."
    if may_refuse and best[winner][1] < _LEAST_GAIN:
        return Choice(None, None, f"{note} None pays, so it ran without one.")
    return Choice(winner, best[winner][0], note)
