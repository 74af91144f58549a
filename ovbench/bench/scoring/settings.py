"""The settings of scoring: on a text, and on lm-eval's tasks."""

import math
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field, PositiveFloat

from ovbench.results.budget import Budget
from ovbench.system.settings import Flag, Keyword, Length, Sequences, Settings, as_list, percent_flag
from ovbench.text.chats import Chat


def _flag(metavar: str, text: str, *, sweep: bool = True) -> Flag:
    return Flag(metavar, text, sweep=sweep, scores=True)


class ChatUse(NamedTuple):
    mode: Chat
    calibration: str | Path | None  # Where it is the scored file too, only the held-out chats are scored.


class TextScoring(Settings):
    data: Annotated[
        str | Path | None,
        _flag(
            "FILE|wikitext2|builtin",
            "Text or chats to score on.  [default: wikitext2]",
        ),
    ] = None
    window: Annotated[
        Length | None, _flag("N", "Tokens in a scored window.  [default: 512, or what the chats need]")
    ] = None
    windows: Annotated[Sequences | None, _flag("N", "Windows to score.  [default: 16]")] = None
    max_perplexity_increase: Annotated[
        float | None,
        BeforeValidator(lambda given: percent_flag("--max-perplexity-increase", given)),
        _flag("PERCENT", "The quality budget: how far perplexity may rise above the source's.", sweep=False),
    ] = None
    max_kl: Annotated[
        float | None,
        Field(ge=0),
        _flag(
            "NATS",
            "The budget for the KL divergence.  [default: ln(1 + the limit of perplexity)]",
            sweep=False,
        ),
    ] = None
    answers: Annotated[
        Path | None,
        _flag(
            "FILE",
            "Write the source's and the variants' answers side by side: .html, .md or .jsonl.",
            sweep=False,
        ),
    ] = None
    reference: Annotated[
        bool, _flag("", "Run the source too, for KL divergence, agreement and flips.", sweep=False)
    ] = True

    @property
    def has_budget(self) -> bool:
        return self.max_perplexity_increase is not None or self.max_kl is not None

    def limits(self, *, from_own_source: bool) -> dict[str, float | None]:
        """By the fields of Quality.

        On text that the source writes, a divergence raises the perplexity by its exponential.
        Another model differs also where it is no worse, so only --max-kl holds for that.
        """
        increase, divergence = self.max_perplexity_increase, self.max_kl
        if divergence is None and from_own_source and increase is not None:
            divergence = math.log1p(increase)
        return {"allowed_increase": increase, "allowed_kl": divergence}

    @property
    def is_described(self) -> bool:
        return any((self.data, self.window, self.windows))


class TaskScoring(Settings):
    tasks: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda given: list(map(str, as_list(given)))),
        _flag("TASK,...", "lm-eval's tasks or groups, JSONL files of questions, or retrieval."),
    ] = ()
    max_task_drop: Annotated[
        float | None,
        BeforeValidator(lambda given: percent_flag("--max-task-drop", given)),
        _flag("PERCENT", "The budget for the share of a task's questions that are lost.", sweep=False),
    ] = None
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


def budget_of(text: TextScoring, tasks: TaskScoring) -> Budget:
    return Budget(text.max_perplexity_increase, text.max_kl, tasks.max_task_drop)
