"""The settings of scoring: on a text, and on lm-eval's tasks."""

from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field, PositiveFloat

from ovbench.system.settings import Flag, Keyword, Length, Sequences, Settings, as_list, percent_flag
from ovbench.text.chats import Chat


def _flag(metavar: str, text: str, *, sweep: bool = True) -> Flag:
    return Flag(metavar, text, sweep=sweep, scores=True)


class ChatUse(NamedTuple):
    mode: Chat
    calibration: str | Path | None  # Where it is the scored file too, only the held-out chats are scored.


class TextScoring(Settings):
    data: Annotated[str | Path | None, _flag("FILE|wikitext2", "Text to score on.  [default: wikitext2]")] = (
        None
    )
    window: Annotated[
        Length | None, _flag("N", "Tokens in a scored window.  [default: 512, or what the chats need]")
    ] = None
    windows: Annotated[Sequences | None, _flag("N", "Windows to score.  [default: 16]")] = None
    max_perplexity_increase: Annotated[
        float | None,
        BeforeValidator(lambda given: percent_flag("--max-perplexity-increase", given)),
        _flag("PERCENT", "Exit 1 when perplexity is further above the source's.", sweep=False),
    ] = None
    reference: Annotated[
        bool, _flag("", "Run the source too, for KL divergence and agreement.", sweep=False)
    ] = True

    @property
    def is_described(self) -> bool:
        return any((self.data, self.window, self.windows))


class TaskScoring(Settings):
    tasks: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda given: list(map(str, as_list(given)))),
        _flag("TASK,...", "lm-eval's tasks or groups, or JSONL files of questions."),
    ] = ()
    limit: Annotated[PositiveFloat | None, _flag("N", "Questions of each task, or below 1 their share.")] = (
        None
    )
    num_fewshot: Annotated[
        int | None, Field(ge=0), _flag("N", "Examples before a question.  [default: the task's]")
    ] = None
    batch_size: Annotated[
        Keyword[Annotated[str, Field(pattern=r"^(auto|[1-9][0-9]{0,4})$")]],
        _flag("N|auto", "Questions at once."),
    ] = "1"
    max_model_len: Annotated[
        Length | None, _flag("N", "Tokens that a task may use.  [default: the model's]")
    ] = None
    add_bos_token: Annotated[bool, _flag("", "Start each question with the BOS token.")] = False
