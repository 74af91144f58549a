"""Scores from lm-eval's results."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ovbench.results.fields import Keys
from ovbench.results.readers.common import OWN_SETTINGS, Reader, blank_row, model_name, type_name
from ovbench.results.schema import TaskScore
from ovbench.results.scores import task_keys


def task_scores(outcome: Mapping[str, Any], settings: str, details: Mapping[str, str]) -> list[TaskScore]:
    """A group with a score of its own stands for its tasks. `details` adds to the settings of some."""
    results, members = outcome["results"], outcome.get("group_subtasks") or {}

    def scores_of(task: str) -> Iterator[TaskScore]:
        measures = results.get(task, {})
        metrics = [
            key
            for key, value in measures.items()
            if "," in key and "_stderr," not in key and _is_number(value)
        ]
        shots = (outcome.get("n-shot") or {}).get(task)
        described = [f"{shots}-shot" if shots is not None else None, settings]
        for key in metrics:
            error = measures.get(key.replace(",", "_stderr,", 1))
            yield TaskScore(
                task=task,
                metric=key.removesuffix(",none"),
                value=measures[key],
                error=error if _is_number(error) else None,
                higher_is_better=(outcome.get("higher_is_better") or {}).get(task, {}).get(key.split(",")[0])
                is not False,
                settings=", ".join(filter(None, [*described, details.get(task)])),
            )
        for member in () if metrics else members.get(task, ()):
            yield from scores_of(member)

    inner = {member for tasks in members.values() for member in tasks}
    return [
        score
        for task in dict.fromkeys([*results, *members])
        if task not in inner
        for score in scores_of(task)
    ]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_results(path: Path, outcome: Mapping[str, Any]) -> list[Keys]:
    config = outcome.get("config") or {}
    arguments = config.get("model_args") or {}
    if not any("," in key for measures in outcome["results"].values() for key in measures):
        outcome = _in_todays_form(outcome, config.get("num_fewshot"))
    if not isinstance(arguments, dict):
        arguments = dict(re.findall(r"(\w+)=([^,]+)", arguments))
    named = arguments.get("pretrained")
    row = blank_row(path, "lm-eval") | {
        "model": model_name(str(outcome.get("model_name") or named or path.stem)),
        "variant": str(config.get("model") or "model"),
        "tool_version": outcome.get("lm_eval_version"),
        "inference_precision": type_name(config.get("model_dtype")),
        "phase": "quality",
        OWN_SETTINGS: {key: str(value) for key, value in arguments.items()},
    }
    return [
        row | task_keys(score) for score in task_scores(outcome, f"limit {config.get('limit') or 'none'}", {})
    ]


def _in_todays_form(outcome: Mapping[str, Any], shots: int | None) -> dict[str, Any]:
    """Before 0.4, a metric named no filter, and all tasks had the same count of examples."""
    results = {
        task: {f"{key},none": value for key, value in measures.items()}
        for task, measures in outcome["results"].items()
    }
    return {"n-shot": dict.fromkeys(results, shots), **outcome, "results": results}


def _read_object(path: Path, content: dict[str, Any]) -> list[Keys] | None:
    results = content.get("results")
    has_tasks = isinstance(results, dict) and all(isinstance(task, dict) for task in results.values())
    is_own = has_tasks and content.keys() & {"configs", "config", "versions", "n-shot"}
    return read_results(path, content) if is_own else None


READER = Reader("lm-eval", _read_object)
