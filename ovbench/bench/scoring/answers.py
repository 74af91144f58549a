"""A model's greedy answers to the prompts, beside the source's. Each uses its own template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ovbench.bench.scoring.cutting import DEFAULT_WINDOWS
from ovbench.bench.scoring.faults import has_sound_json, loops
from ovbench.bench.scoring.windows import Windows
from ovbench.engines.base import Scored
from ovbench.models.config import context_limit
from ovbench.models.source import Source
from ovbench.results.exchanges import BROKEN_JSON, LOOPS, UNENDED, Asked, Exchange, Said
from ovbench.results.schema import AnswerCounts
from ovbench.system.child import importing
from ovbench.system.console import Progress
from ovbench.system.model_files import ending_tokens
from ovbench.text.chat_tokens import ChatFormat
from ovbench.text.conversations import Conversation
from ovbench.text.openings import by_opening
from ovbench.text.tokenizer import load_tokenizer, text_of

_ANSWER_TOKENS, _MOST_ANSWER_TOKENS = 256, 1024
_CONTINUATION_TOKENS, _OPENING_CHARACTERS = 64, 160


class Prompts(NamedTuple):
    prompts: list[Conversation | str]
    most_tokens: int  # Of the source's answers.


class Answer(NamedTuple):
    text: str
    tokens: list[int]
    has_ended: bool


def prompts_of(windows: Windows) -> Prompts:
    """Each chat up to its last answer, or without chats, the beginning of each window."""
    chats = [window for window in windows.cut.windows if isinstance(window.sample, Conversation)]
    if not chats:
        spread = windows.samples[:: -(-len(windows) // DEFAULT_WINDOWS)]
        whole = ("".join(sample) for sample in spread if not isinstance(sample, Conversation))
        openings = (text[: min(_OPENING_CHARACTERS, len(text) // 2 + 1)] for text in whole)
        return Prompts([text.rpartition(" ")[0] or text for text in openings], _CONTINUATION_TOKENS)
    usual = np.median([window.scored[::-1].argmin() for window in chats])  # Of the last answers.
    asked = [sample.asked() for sample in windows.samples if isinstance(sample, Conversation)]
    prompts: list[Conversation | str] = [chat for chat in dict.fromkeys(asked) if chat.turns]
    return Prompts(prompts[:DEFAULT_WINDOWS], int(np.clip(2 * usual, _ANSWER_TOKENS, _MOST_ANSWER_TOKENS)))


def answers_of_source(source: Source, asked: Prompts, trust_remote_code: bool) -> list[Answer]:
    with importing():
        from ovbench.models.streamed import StreamedModel

    speaker = _Speaker(source.checkpoint, source.config, asked, trust_remote_code)
    progress = Progress(f"{source.name} itself answers", len(asked.prompts))
    model, answers = StreamedModel(source, trust_remote_code, keeps_blocks=True), {}
    groups = by_opening([prompt[:-1] for prompt in speaker.prompts])
    most = [speaker.room(index, asked.most_tokens) for index in range(len(asked.prompts))]
    for index, tokens in model.answers(speaker.prompts, groups, most, speaker.ends):
        answers[index] = speaker.answer(tokens)
        progress.advance()
    return [answers[index] for index in sorted(answers)]


def answers_of(
    model: Scored, asked: Prompts, theirs: Sequence[Answer], trust_remote_code: bool
) -> list[Answer]:
    """Each may be twice as long as the source's, so that a longer one is not called endless."""
    speaker = _Speaker(model.folder, model.config, asked, trust_remote_code)
    progress, loaded, answers = Progress(f"{model.case.short_name} answers", len(theirs)), model.load(), []
    for index, source in enumerate(theirs):
        most = speaker.room(index, max(asked.most_tokens, 2 * len(source.tokens) * source.has_ended))
        answers.append(speaker.answer(loaded.greedy(speaker.prompts[index], most, speaker.ends)))
        progress.advance()
    return answers


def compared(
    asked: Prompts, theirs: Sequence[Answer], ours: Sequence[Answer]
) -> tuple[AnswerCounts, list[Exchange]]:
    exchanges = [
        Exchange(_as_asked(number, prompt), _judged(source, source), _judged(answer, source))
        for number, (prompt, source, answer) in enumerate(zip(asked.prompts, theirs, ours, strict=True))
    ]
    new = [mark for _, source, said in exchanges for mark in said.marks if mark not in source.marks]
    counts = AnswerCounts(
        answers=len(exchanges),
        same_answers=sum(said.text == source.text for _, source, said in exchanges),
        faulty=sum(bool(exchange.variant.marks) for exchange in exchanges),
        faulty_in_source=sum(bool(exchange.source.marks) for exchange in exchanges),
        looping_answers=new.count(LOOPS),
        unended_answers=new.count(UNENDED),
        broken_json_answers=new.count(BROKEN_JSON),
    )
    return counts, exchanges


def _judged(answer: Answer, source: Answer) -> Said:
    faults = {
        LOOPS: loops(answer.tokens),
        UNENDED: source.has_ended and not answer.has_ended,
        BROKEN_JSON: has_sound_json(source.text) and not has_sound_json(answer.text),
    }
    return Said(answer.text, tuple(fault for fault, is_there in faults.items() if is_there))


def _as_asked(number: int, prompt: Conversation | str) -> Asked:
    if isinstance(prompt, str):
        return Asked(number, prompt)
    *earlier, last = prompt.turns
    return Asked(number, last.text, tuple((turn.role, turn.text) for turn in earlier))


class _Speaker:
    """What a model's own files make of the prompts, and of its tokens."""

    def __init__(self, folder: Path, config: dict[str, Any], asked: Prompts, trust_remote_code: bool) -> None:
        self._tokenizer = tokenizer = load_tokenizer(folder, trust_remote_code)
        self._limit, chat = context_limit(config), ChatFormat(tokenizer)
        rows = (
            np.array(tokenizer.encode(prompt), np.int64)
            if isinstance(prompt, str)
            else chat.tokens(prompt, asks=True)
            for prompt in asked.prompts
        )
        self.prompts = [row[1 - self._limit :] if self._limit else row for row in rows]
        self.ends = ending_tokens(folder) or {tokenizer.eos_token_id} - {None}

    def room(self, index: int, most: int) -> int:
        return min(most, self._limit - len(self.prompts[index])) if self._limit else most

    def answer(self, tokens: list[int]) -> Answer:
        has_ended = tokens[-1] in self.ends
        return Answer(text_of(tokens[: len(tokens) - has_ended], self._tokenizer), tokens, has_ended)
