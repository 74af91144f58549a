"""The single questions behind a task's score, from lm-eval's samples."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ovbench.results.exchanges import TO_RIGHT, TO_WRONG, Asked, Exchange, Said
from ovbench.results.schema import TaskScore


class Item(NamedTuple):
    question: str
    expected: str
    said: str
    is_right: bool


def items_of(outcome: Mapping[str, Any], score: TaskScore) -> list[Item]:
    """None, unless the score is the share of them that is right."""
    metric, _, named = score.metric.partition(",")
    samples = [sample for sample in _samples(outcome, score.task) if sample["filter"] == (named or "none")]
    values: list[Any] = [sample.get(metric) for sample in samples]
    is_share = values and all(isinstance(value, int | float) or hasattr(value, "item") for value in values)
    if not (
        is_share
        and set(values) <= {0, 1}
        and math.isclose(statistics.fmean(values), score.value, abs_tol=1e-9)
    ):
        return []
    return [_item(sample, metric) for sample in samples]


def flips_between(score: TaskScore, theirs: Sequence[Item], ours: Sequence[Item]) -> Iterator[Exchange]:
    for number, (source, item) in enumerate(zip(theirs, ours, strict=False)):
        if source.is_right != item.is_right:
            asked = Asked(number, item.question, task=f"{score.task}, {score.metric}", expected=item.expected)
            yield Exchange(
                asked, Said(source.said), Said(item.said, (TO_RIGHT if item.is_right else TO_WRONG,))
            )


def _samples(outcome: Mapping[str, Any], task: str) -> Iterator[dict[str, Any]]:
    yield from sorted(outcome["samples"].get(task, ()), key=lambda sample: sample["doc_id"])
    for member in sorted((outcome.get("group_subtasks") or {}).get(task, ())):
        yield from _samples(outcome, member)


def _item(sample: Mapping[str, Any], metric: str) -> Item:
    requests, expected, responses = sample["arguments"], sample["target"], sample["filtered_resps"]
    if isinstance(responses[0], tuple | list):  # A likelihood for each choice.
        choices = [str(request[1]).removeprefix(" ") for request in requests]
        lengths = [max(1, len(choice)) if metric == "acc_norm" else 1 for choice in choices]
        said = choices[max(range(len(choices)), key=lambda at: responses[at][0] / lengths[at])]
        expected = choices[expected] if isinstance(expected, int) and expected < len(choices) else expected
    else:
        said = sample["resps"][0][0]
    return Item(
        str(sample["doc"].get("question") or requests[0][0]), str(expected), str(said), bool(sample[metric])
    )
