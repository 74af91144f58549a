"""llama-batched-bench's table and its JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ovbench.results.fields import Keys
from ovbench.results.readers.common import SETTINGS, Reader, as_number, cells_of
from ovbench.results.readers.llama_log import runs_in

_TOOL = "llama-batched-bench"
_COLUMNS = {"PP": "pp", "TG": "tg", "B": "pl", "N_KV": "n_kv", "S_PP t/s": "speed_pp", "S_TG t/s": "speed_tg"}
_SETTINGS = ("n_batch", "n_ubatch", "is_tg_separate", "n_gpu_layers")


def _tests(text: str) -> Iterator[dict[str, Any]]:
    settings, header = dict[str, str](), list[str]()
    for line in text.splitlines():
        cells = cells_of(line)
        if found := re.search(r'\{[^{}]*"speed_pp"[^{}]*\}', line):
            yield json.loads(re.sub(r": -?(nan|inf)\b", ": null", found[0]))
        elif "n_kv_max =" in line:
            settings = dict(re.findall(r"(\w+) = (-?\d+)", line))
        elif set(cells) >= _COLUMNS.keys():
            header = [_COLUMNS.get(cell, cell) for cell in cells]
        elif header and len(cells) == len(header) and all(cell.isdigit() for cell in cells[:3]):
            yield settings | dict(zip(header, cells, strict=True))


def _rows_of(path: Path, row: Keys, test: dict[str, Any]) -> Iterator[Keys]:
    def number(key: str) -> float:
        return as_number(test.get(key), f"{path}, {key}") or 0

    prompt, generated, batch = (int(number(key)) for key in ("pp", "tg", "pl"))
    is_shared = batch > 1 and bool(number("is_pp_shared") or number("n_kv") < batch * (prompt + generated))
    row = row | {
        "workload": "generate",
        "batch": batch,
        "context": prompt,
        "new_tokens": generated or None,
        "attention": {1: "flash", -1: "auto"}.get(int(number("flash_attn"))),
        "extra_args": "is_pp_shared=1" if is_shared else None,
        SETTINGS: {key: str(test[key]) for key in _SETTINGS if key in test},
    }
    # Its times have only three decimals, so they are taken from the speeds.
    for phase, speed, tokens, threads in (
        ("prefill", number("speed_pp"), prompt * (1 if is_shared else batch), number("n_threads_batch")),
        ("decode", number("speed_tg"), batch, number("n_threads")),
    ):
        if speed:
            figures = {"tokens_per_s": speed, "latency_ms": 1000 * tokens / speed}
            yield row | figures | {"phase": phase, "threads": int(threads) if 0 < threads < 1 << 31 else None}


def _read_text(path: Path, text: str) -> list[Keys] | None:
    if "S_PP t/s" not in text and '"speed_pp"' not in text:
        return None
    runs = runs_in(path, text, _TOOL)
    return [row for run, part in runs for test in _tests(part) for row in _rows_of(path, run, test)] or None


READER = Reader(_TOOL, read_text=_read_text, columns=frozenset(_COLUMNS))
