"""A short trial of one draft: what each number of guesses gains over the same model without it."""

import itertools
import statistics
from collections.abc import Callable, Sequence

from ovbench.engines.genai.pipeline import Pipeline
from ovbench.engines.serving.answering import Answering
from ovbench.engines.serving.traffic import Ask
from ovbench.engines.sessions import Call

GUESSES = (1, 2, 3, 5, 7)
_TURNS, _TOKENS_OF_A_TURN = 16, 8
_ANSWER_TOKENS = 40  # So that several prompts have their say.
_STILL_RISING = 0.98


def try_guesses(
    plain: Pipeline,
    drafted: Pipeline,
    ask: Callable[[int], Ask],
    sequences: int,
    guesses: Sequence[int],
    *,
    counts_prompts: bool,
) -> dict[int, float]:
    """More guesses are tried while they gain. The two take turns, as the machine drifts."""

    def short(index: int) -> Ask:
        return Ask(ask(index).prompt, min(_ANSWER_TOKENS, ask(index).new_tokens))

    without, gains, prompts_ms = Answering(plain, short, sequences), dict[int, float](), [0.0, 0.0]
    for count in guesses:
        drafted.guesses = count
        sessions, turns = (without, Answering(drafted, short, sequences)), max(4, _TURNS // sequences)
        if counts_prompts and not gains:  # Later trials find the prompts in the cache.
            prompts_ms = [session.warming_ms for session in sessions]
        # Without a draft every token takes as long, so a few will do.
        sizes = (_TOKENS_OF_A_TURN // 4, _TOKENS_OF_A_TURN)
        timed = [
            [
                session.run(Call.TOKEN, size).latencies_ms
                for session, size in zip(sessions, sizes, strict=True)
            ]
            for _ in range(turns)
        ]
        length = statistics.fmean(ask(index).new_tokens for index in range(sequences))
        before, after = (
            prompt + length * statistics.fmean(itertools.chain(*side))
            for prompt, side in zip(prompts_ms, zip(*timed, strict=True), strict=True)
        )
        gains[count] = before / after
        if gains[count] < _STILL_RISING * max(gains.values()):
            break
    return gains
