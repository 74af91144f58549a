"""A task that is generated: codes are hidden all through one long text, and each is asked for."""

import itertools
import random
from collections.abc import Callable
from typing import Any

from ovbench.system.errors import InputError

RETRIEVAL = "retrieval"
USUAL_TOKENS = 4096
_MOST_CODES, _TOKENS_A_CODE = 160, 26
_ANSWER_TOKENS = 8
_BEFORE_QUESTION = "\nHere is one of them again.\n"
_COLOURS = "red blue green yellow black white silver golden brown purple orange grey pink".split()  # noqa: SIM905
_THINGS = "door chest gate locker drawer safe cabin trunk shed tower cellar garage office".split()  # noqa: SIM905
_FILLERS = (
    ("The porter", "A visitor", "The night guard", "Our cook", "The gardener", "A courier"),
    ("swept", "painted", "walked past", "asked about", "measured", "waited in"),
    ("the hall", "the yard", "the stairs", "the kitchen", "the library", "the porch"),
    ("before lunch.", "in the rain.", "once again.", "at dawn.", "for an hour.", "without a word."),
)


def retrieval_documents(count_tokens: Callable[[str], int], length: int) -> list[dict[str, str]]:
    """All share the text, so a cache reads it once. In their order, any first few cover all of its depth."""
    draw = random.Random(0)
    names = [f"The code of the {colour} {thing} is" for colour, thing in itertools.product(_COLOURS, _THINGS)]
    draw.shuffle(names)
    room = length - _ANSWER_TOKENS - max(count_tokens(_BEFORE_QUESTION + name) for name in names) - 2
    spacing = max(_TOKENS_A_CODE, room / min(_MOST_CODES, len(names)))
    lines, codes, used = [], dict[str, str](), 0
    while True:
        name = names[len(codes)] if len(codes) < len(names) and used >= spacing * len(codes) else None
        code = str(draw.randrange(1000, 10_000))
        line = f"{name} {code}.\n" if name else " ".join(map(draw.choice, _FILLERS)) + "\n"
        if (used := used + count_tokens(line)) > room:
            break
        lines.append(line)
        codes |= {name: code} if name else {}
    if not codes:
        raise InputError(f"The task {RETRIEVAL} does not fit {length} tokens. Raise --max-model-len.")
    text = "".join(lines) + _BEFORE_QUESTION
    return [
        {"text": text, "question": name, "answer": codes[name]} for name in draw.sample([*codes], len(codes))
    ]


def retrieval_config(documents: list[dict[str, str]]) -> dict[str, Any]:
    import datasets

    first_number = [{"function": "regex", "regex_pattern": r"(\d+)"}, {"function": "take_first"}]
    return {
        "task": RETRIEVAL,
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(documents)),
        "test_split": "test",
        "num_fewshot": 0,
        "doc_to_text": "{{text}}{{question}}",
        "doc_to_target": "answer",
        "output_type": "generate_until",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": _ANSWER_TOKENS},
        "filter_list": [{"name": "first-number", "filter": first_number}],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
