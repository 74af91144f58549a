"""Rows from files and folders of any tool's results, recognised by their content."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ovbench.results.fields import Keys, Row
from ovbench.results.readers import (
    benchmark_app,
    guidellm,
    llama_batched_bench,
    llama_bench,
    llama_perplexity,
    llm_bench,
    lm_eval,
    optimum,
    optimum_2023,
    vllm,
)
from ovbench.results.readers.cases import settle_cases
from ovbench.results.readers.common import cells_of
from ovbench.results.rows import add_gpu_ratios, make_rows
from ovbench.results.store import Record, find_files, quick_result, report_problems, validate_result
from ovbench.system.console import format_bytes
from ovbench.system.errors import InputError, require_choice, summarize
from ovbench.system.files import parse_json, read_lines, read_text

LARGEST_TABLE = 2 << 30  # It is read a line at a time.
LARGEST_FILE = 256 << 20
DEEPEST_JSON = 64
_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".log", ".txt", ".out", ".md", ".sql")
_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_OF_LLAMA_CPP = re.compile('"build_commit"|"speed_pp"')  # Its tools' own lines may stand among their JSON.
_TABLE_RULE = re.compile(r"\|? *:?-+:? *(\| *:?-+:? *)+\|?")
_OWN_KEY = re.compile(r'"schema_version"\s*:')
READERS = [
    module.READER
    for module in (
        benchmark_app,
        llama_bench,
        llm_bench,
        lm_eval,
        optimum,
        optimum_2023,
        llama_batched_bench,
        llama_perplexity,
        vllm,
        guidellm,
    )
]


def load_rows(paths: Iterable[Path], baseline: str | None) -> list[Row]:
    paths, problems = list(paths), list[str]()
    records: list[Record] = []
    foreign: list[Keys] = []
    for file in find_files(paths, _SUFFIXES):
        try:
            found = _read(file, problems)
        except InputError as error:
            problems.append(str(error))
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            problems.append(
                f"{file} lacks what its format should have ({summarize(error)[:80]}). Restore the file."
            )
        else:
            if not found and not optimum.is_config_of_a_report(file):
                problems.append(f"{file} holds no measurement. Check that its run finished.")
            records += [found] if isinstance(found, Record) else []
            foreign += [] if isinstance(found, Record) else found
    report_problems(problems, paths, found_any=bool(records or foreign))
    ours = {record.result.case.variant for record in records}
    if baseline:
        baseline = require_choice("baseline", baseline, ours | {row["variant"] for row in foreign})
    settle_cases(foreign, baseline)
    rows = make_rows(
        sorted(records, key=lambda record: record.result.created), baseline if baseline in ours else None
    ) + [Row(**keys) for keys in foreign]
    add_gpu_ratios(rows)
    return rows


def _read(path: Path, problems: list[str]) -> Record | list[Keys]:
    size = path.stat().st_size if path.exists() else 0
    if path.suffix == ".json" and size <= LARGEST_FILE and (result := quick_result(path)):
        return Record(path, result)
    opening = "".join(itertools.islice(read_lines(path, 1 << 16), 20)).lstrip()
    is_json = opening.startswith("{") or re.match(r"\[\s*[\[{\]]", opening)
    is_table = not is_json and "config.backend." in opening.lower()
    if size > (limit := LARGEST_TABLE if is_table else LARGEST_FILE):
        raise InputError(
            f"{path} has {format_bytes(size)}, and the limit is {format_bytes(limit)}. Split it."
        )
    if is_table:
        return optimum.read_table(path)
    text = read_text(path)
    if is_json and not (_OF_LLAMA_CPP.search(text, 0, 4000) and not _OWN_KEY.search(text)):
        return _read_json(path, text)
    if _OWN_KEY.search(text):  # It holds benchmark_app's log, and must not be taken for one.
        raise InputError(f"{path} holds an ovbench result, with other text before it. Remove that text.")
    # A post or a script's log may hold the output of several tools.
    found = {reader: rows for reader in READERS if (rows := reader.read_text(path, text)) is not None}
    rows = _first(path, [list(itertools.chain(*found.values())) if found else None])
    problems += _unread_tables(path, text, [reader.columns for reader in found if reader.columns])
    return rows


def _unread_tables(path: Path, text: str, read: list[frozenset[str]]) -> Iterator[str]:
    lines = [line.strip() for line in text.splitlines()]
    for number, (header, rule, first) in enumerate(zip(lines, lines[1:], [*lines[2:], ""], strict=False), 1):
        if "|" in header and _TABLE_RULE.fullmatch(rule):
            names = cells_of(header)
            if not any(columns <= set(names) for columns in read) or len(cells_of(first)) != len(names):
                yield f"{path}, line {number}: the table of {', '.join(names)[:80]} gives no rows."


def _read_json(path: Path, text: str) -> Record | list[Keys]:
    brackets = re.finditer(r"[\[\]{}]", _JSON_STRING.sub("", text))
    if any(
        depth > DEEPEST_JSON
        for depth in itertools.accumulate(1 if mark[0] in "[{" else -1 for mark in brackets)
    ):
        raise InputError(f"{path} is nested more than {DEEPEST_JSON} deep. Check that it is the right file.")
    lines = [line for line in text.splitlines() if line.strip()]
    is_lines = len(lines) > 1 and all(line.startswith("{") for line in lines)
    content = [parse_json(line, path) for line in lines] if is_lines else parse_json(text, path)
    if isinstance(content, dict) and "schema_version" in content:
        return Record(path, validate_result(content, path))
    return [
        row
        for item in (content if content and isinstance(content, list) else [content])
        for row in _first(
            path, (reader.read_object(path, item) for reader in READERS if isinstance(item, dict))
        )
    ]


def _first(path: Path, attempts: Iterable[list[Keys] | None]) -> list[Keys]:
    if (rows := next((rows for rows in attempts if rows is not None), None)) is None:
        tools = ", ".join(dict.fromkeys(reader.tool for reader in READERS))
        raise InputError(f"{path} is not a result of ovbench or of {tools}. Give one of those.")
    return rows
