"""A load's requests as text. None is like an earlier one, as the server may keep a prefix cache."""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from ovbench.engines.endpoint.client import Failed
from ovbench.engines.endpoint.dialect import Dialect, explained
from ovbench.engines.serving.traffic import Answer, Ask
from ovbench.system.errors import OvbenchError
from ovbench.text.conversations import Conversation
from ovbench.text.messages import Turn
from ovbench.text.prompts import Prompt, with_first_words

# Each is one token in the usual vocabularies.
_WORDS = """
time year people way day man thing woman life child world school state family student group country
problem hand part place case week company system program question work government number night point
home water room mother area money story fact month lot right study book eye job word business issue
side kind head house service friend father power hour game line end member law car city name team
minute idea body back parent face level office door health person art war history party result
change morning reason girl moment air force
""".split()  # noqa: SIM905
_FEW_WORDS, _FIRST_WORDS = 2, 4
_SAMPLE_CHARACTERS = 1200


def random_requests(dialect: Dialect, context: int, new_tokens: int) -> Callable[[int], Ask]:
    counts = (_FEW_WORDS, max(2 * _FEW_WORDS, context // 8))
    try:
        few, many = (dialect.prompt_tokens(_words(count)) for count in counts)
    except Failed as failure:
        raise OvbenchError(explained(dialect.client.url, failure)) from None
    count = max(1, counts[0] + round((context - few) * (counts[1] - counts[0]) / max(1, many - few)))
    return lambda _: Ask(Conversation((Turn("user", _words(count)),)), new_tokens)


def chat_requests(
    dialect: Dialect, chats: Sequence[Sequence[Prompt]], new_tokens: int | None
) -> Callable[[int], Ask]:
    """A few random words open each conversation. It goes on from the server's own answers."""
    answers = [prompt.answer for turns in chats for prompt in turns if prompt.answer]
    length_of = (lambda _: new_tokens) if new_tokens else _answer_lengths(dialect, answers)

    def asked(turns: Sequence[Prompt], at: int, earlier: Conversation, answer: Answer | None) -> Ask:
        whole, said, known = turns[at].asked.turns, earlier.turns, len(earlier.turns)
        if at:
            last = whole[known]
            said += (
                last._replace(content=answer.text) if answer and answer.text and not last.calls else last,
            )
        prompt = replace(earlier, turns=(*said, *whole[len(said) :]))
        follow_up = functools.partial(asked, turns, at + 1, prompt) if turns[at + 1 :] else None
        history = replace(prompt, turns=(*said, whole[-1]._replace(content="."))) if at else None
        return Ask(prompt, length_of(turns[at].answer), follow_up, history)

    def opening(index: int) -> Ask:
        turns = chats[index % len(chats)]
        return asked(turns, 0, with_first_words(turns[0].asked, f"({_words(_FIRST_WORDS)}) "), None)

    return opening


def _answer_lengths(dialect: Dialect, answers: Sequence[str]) -> Callable[[str], int]:
    """Without a tokenizer, the server counts the tokens of a sample."""
    usual = sorted(answers, key=len)[len(answers) // 2]
    if dialect.tokenizer:
        return functools.cache(lambda answer: max(1, dialect.tokens_in(answer or usual)))
    sample = " ".join(answer[: _SAMPLE_CHARACTERS // 8] for answer in answers)[:_SAMPLE_CHARACTERS]
    try:
        share = (dialect.prompt_tokens(f". {sample}") - dialect.prompt_tokens(".")) / len(sample)
    except Failed as failure:
        raise OvbenchError(f"It did not count a sample of the answers. {failure} Give --tokenizer.") from None
    return lambda answer: max(1, round(share * len(answer or usual)))


def _words(count: int) -> str:
    return " ".join(random.Random().choices(_WORDS, k=count))
