"""After the winner is known: whether guessing tokens makes it faster on real prompts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovbench.artifacts.server.drafts import AUTO, LOOKUP, OFF
from ovbench.bench.request import Request
from ovbench.decision.question import Question
from ovbench.results.fields import Keys, Row, known
from ovbench.results.store import Record
from ovbench.system.console import number
from ovbench.text.builtin import BUILTIN_CHATS

_OF_THE_ROW = (
    "draft",
    "draft_tokens",
    "tokens_per_pass",
    "draft_speedup",
    "draft_speedup_low",
    "draft_speedup_high",
)
_ROUNDS = 1


def draft_request(question: Question, winner: Row) -> Request:
    keywords = {
        name: value for name, value in question.keywords.items() if name not in ("context", "baseline")
    }
    if not question.traffic:
        keywords.pop("new_tokens", None)
    prompts = question.prompts or (keywords["data"] if question.traffic else BUILTIN_CHATS)
    drafting = {"draft": [AUTO, *question.drafts.draft_models], "draft_tokens": question.drafts.draft_tokens}
    given = {"kernel": winner.kernel, "kv_dtype": winner.kv_dtype, "prompts": prompts}
    return Request.of({"rounds": _ROUNDS} | keywords | given | drafting, times=True)


def gain_keys(drafted: Row | None) -> Keys:
    return {key: drafted.get(key) for key in _OF_THE_ROW} if drafted and pays(drafted) else {}


def pays(drafted: Row) -> bool:
    return drafted.draft != OFF and (drafted.draft_speedup_low or 0) > 1


def export_flags(drafted: Row, records: list[Record]) -> Mapping[str, Any]:
    (path,) = (record.result.executed.draft_path for record in records if record.shown_path == drafted.result)
    return {"draft": Path(path) if path else LOOKUP, "draft_tokens": drafted.draft_tokens}


def draft_sentence(drafted: Row, question: Question) -> str:
    prompts = "your prompts" if question.traffic or question.prompts else "the built-in chats"
    if drafted.status != "ok":
        return f"No draft was tried: {drafted.reason}"
    if not pays(drafted):
        others = (
            ""
            if question.drafts.draft_models
            else " --draft takes a small model of the same family, which may."
        )
        return f"Speculative decoding does not pay on {prompts}.{others}"
    guesser = "from the prompt" if drafted.draft == LOOKUP else f"by {drafted.draft}"
    gain = "{:.2f} times ({:.2f} to {:.2f})".format(*map(drafted.get, _OF_THE_ROW[-3:]))
    return (
        f"With {drafted.draft_tokens} tokens a pass guessed {guesser}, it decodes {prompts} {gain} as fast "
        f"as without: {number(known(drafted.tokens_per_s))} tokens/s. That holds for greedy requests."
    )
