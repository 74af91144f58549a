"""A user's file of questions as an lm-eval task, which needs no Hub."""

import re
import string
from pathlib import Path
from typing import Any

from ovbench.system.errors import InputError
from ovbench.system.tables import read_records

_COLUMNS = {
    "question": ("question", "prompt", "query", "input"),
    "answer": ("answer", "label", "target", "gold", "answerkey", "output"),
    "choices": ("choices", "options", "endings"),
}
_FINAL_ANSWER = "####"  # GSM8K ends its worked answers with it.
_NUMBER = r"(-?[0-9][0-9,]*(?:\.[0-9]+)?)"

Document = dict[str, Any]


def read_documents(path: Path) -> list[Document]:
    documents = []
    for line, record in read_records(path, lambda name: any(name in names for names in _COLUMNS.values())):
        found = {
            key: next((record[name] for name in names if name in record), None)
            for key, names in _COLUMNS.items()
        }
        place = f"{path}, record {line}"
        if found["question"] in (None, "") or found["answer"] in (None, ""):
            raise InputError(
                f"{place} needs a `question` and an `answer`; for multiple choice, also `choices`."
            )
        document = {"question": str(found["question"]), "answer": str(found["answer"])}
        documents.append(document if found["choices"] is None else document | _choice(found, place))
        if documents[-1].keys() != documents[0].keys():
            raise InputError(f"{place}: some records have `choices` and some do not. Make two files.")
    if not documents:
        raise InputError(f"{path} is empty. Give a file with questions and answers.")
    return documents


def task_config(path: Path) -> dict[str, Any]:
    import datasets

    documents = read_documents(path)
    config = {
        "task": path.stem,
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(documents)),
        "test_split": "test",
        "fewshot_split": "test",  # lm-eval keeps a question out of its own examples.
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "answer",
    }
    if "choices" in documents[0]:
        metrics = [
            {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
        ]
        return config | {"output_type": "multiple_choice", "doc_to_choice": "choices", "metric_list": metrics}
    is_worked = all(_FINAL_ANSWER in document["answer"] for document in documents)
    ignored = [rf"(?s).*{_FINAL_ANSWER}\s*", ","] if is_worked else [r"^\s+|\.?\s*$"]
    pick = {"regex_pattern": _NUMBER, "group_select": -1} if is_worked else {"regex_pattern": r"\s*(.*)"}
    return config | {
        "output_type": "generate_until",
        "generation_kwargs": {
            "until": ["Question:"] if is_worked else ["\n"],
            "max_gen_toks": 256 if is_worked else 32,
        },
        "filter_list": [
            {
                "name": "last-number" if is_worked else "first-line",
                "filter": [{"function": "regex", **pick}, {"function": "take_first"}],
            }
        ],
        "metric_list": [
            {
                "metric": "exact_match",
                "aggregation": "mean",
                "higher_is_better": True,
                "ignore_case": True,
                "regexes_to_ignore": ignored,
            }
        ],
    }


def _choice(found: dict[str, Any], place: str) -> Document:
    """The answer is an index from 0, the choice's own text, or a letter."""
    given, answer = found["choices"], found["answer"]
    given = given.get("text") if isinstance(given, dict) else given
    if not isinstance(given, list) or len(given) < 2:
        raise InputError(f"{place}: `choices` must be a list of two or more.")
    choices = [str(choice) for choice in given]
    if isinstance(answer, str) and answer in choices:
        index = choices.index(answer)
    elif re.fullmatch(r"[A-Za-z]", str(answer)):
        index = string.ascii_lowercase.index(answer.lower())
    else:
        index = int(answer) if str(answer).isdecimal() else -1
    if not 0 <= index < len(choices):
        raise InputError(
            f"{place}: the answer is none of its choices. Give its text, letter, or index from 0."
        )
    return {"choices": choices, "answer": index}
