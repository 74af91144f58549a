"""A file's conversations as people would hold them: each is new, and goes on from the model's own answer."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ovbench.engines.serving.traffic import Answer, Ask

_MOST_FOR_A_TRIAL = 8


class TokenTurn(NamedTuple):
    prompt: list[int]
    new_tokens: int
    opening: int = 0  # The tokens before the user's first word, such as a system prompt.
    number: int = 0  # Within its conversation.
    last_answer: int = 0  # Its tokens, if this prompt is the last one and that answer and more.


def without_trial(turns: Sequence[TokenTurn]) -> tuple[Sequence[TokenTurn], Sequence[TokenTurn]]:
    """Those to time, and the last few conversations, on which a draft is tuned. One alone serves both."""
    firsts = [at for at, turn in enumerate(turns) if not turn.number]
    cut = firsts[-min(_MOST_FOR_A_TRIAL, max(1, len(firsts) // 4))]
    return turns[:cut] or turns, turns[cut:]


def conversations_of(turns: Sequence[TokenTurn], vocabulary: int | None) -> Callable[[int], Ask]:
    """With `vocabulary`, the user's first token differs in each lap, so that no cache knows the rest."""
    firsts = [at for at, turn in enumerate(turns) if not turn.number]

    def asked(at: int, lap: int, earlier: Sequence[int], answer: Answer | None) -> Ask:
        turn = turns[at]
        prompt, own = list(turn.prompt), min(turn.opening, len(turn.prompt) - 1)
        prompt[own] = (prompt[own] + lap) % vocabulary if vocabulary else prompt[own]
        if turn.last_answer:
            said = [*earlier, *(answer.tokens[: turn.last_answer] if answer else ())]
            prompt[: len(said)] = said
        goes_on = at + 1 < len(turns) and turns[at + 1].number
        return Ask(
            prompt,
            turn.new_tokens,
            functools.partial(asked, at + 1, lap, prompt) if goes_on else None,
            prompt[: len(earlier) + turn.last_answer] if turn.number else None,
        )

    return lambda index: asked(firsts[index % len(firsts)], index // len(firsts), (), None)
