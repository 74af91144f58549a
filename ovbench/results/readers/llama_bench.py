"""llama-bench's Markdown, CSV, JSON, JSON Lines and SQL, also among its start-up lines."""

import csv
import json
import re
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ovbench.results.fields import Keys
from ovbench.results.readers.common import SETTINGS, Reader, as_number, blank_row, cells_of, model_name
from ovbench.results.readers.llama_log import GGUF_TYPE, model_of

_BLAS = re.compile(r"^(MKL|OpenBLAS|BLIS|BLAS|NVPL|Accelerate), ")  # Such builds list it as a CPU.
_ON_THE_CPU = ("cpu", "blas", "zendnn", "kleidiai", "amx", "rpc", "")
_OLD_BACKENDS = ("cuda", "metal", "vulkan", "kompute", "sycl", "opencl")  # Each had a column.
_OF_ITS_TABLE = frozenset({"test", "t/s"})
_NEEDED = {"avg_ts", "n_prompt", "n_gen"}
_NO_SETTING = re.compile(
    r"(avg|stddev|samples|model)_.*|n_(prompt|gen|depth|threads)|(cpu|gpu)_info|test_time|build_number|type_k|flash_attn"
)
_COLUMNS = {
    "model": "model_type", "backend": "backends", "threads": "n_threads", "ngl": "n_gpu_layers",
    "fa": "flash_attn",
    "dev": "devices", "sm": "split_mode", "nkvo": "no_kv_offload", "mmap": "use_mmap", "ts": "tensor_split",
    "t/s": "avg_ts", "params": "model_n_params", "size": "model_size",
}  # fmt: skip
_UNITS = {"MiB": 1 << 20, "GiB": 1 << 30}
_OBJECT = re.compile(r'\{[^{}]*"avg_ts"[^{}]*\}')
_INSERT = re.compile(r"INSERT INTO \w+ \(([\w, ]+)\) VALUES \('(.*)'\);")


def read_test(path: Path, test: Mapping[str, Any]) -> Keys:
    def number(key: str) -> float | None:
        return as_number(test.get(key), f"{path}, {key}")

    prompt, generated, depth = (int(number(key) or 0) for key in ("n_prompt", "n_gen", "n_depth"))
    kind = re.sub(r"(_K) - ([SML])\w+", r"\1_\2", re.sub(r" (mostly|all) ", " ", str(test["model_type"])))
    file = model_name(str(test.get("model_filename") or kind.replace(" ", "-"))).removesuffix(".gguf")
    stored = [
        *GGUF_TYPE.finditer(f" {kind}"),
        *(GGUF_TYPE.finditer(file) if test.get("model_filename") else ()),
    ]
    speed, device = number("avg_ts"), _device(test)
    if not speed or speed < 0:
        raise ValueError("a speed")
    samples = test.get("samples_ns") or [number("avg_ns") or 1e9 * (prompt + generated) / speed]
    milliseconds, flash = statistics.median(samples) / 1e6, _plain(test.get("flash_attn", 0))
    row = blank_row(path, "llama-bench") | {
        "model": model_of(file),
        "variant": stored[-1][1].upper() if stored else "unknown",
        "tool_version": test.get("build_commit"),
        "device": device,
        "gpu": test.get("gpu_info") or None if device != "cpu" else None,
        "machine": _BLAS.sub("", test.get("cpu_info") or "") or None,
        "workload": "generate",
        "batch": 1,
        "threads": int(number("n_threads") or 0) or None,
        "kv_dtype": test.get("type_k"),
        "attention": {"0": None, "off": None, "-1": "auto", "auto": "auto"}.get(flash, "flash"),
        "weight_bytes": round(number("model_size") or 0) or None,
        "tokens_per_s": speed,
        SETTINGS: {key: _plain(value) for key, value in test.items() if not _NO_SETTING.fullmatch(key)},
    }
    if not prompt:
        return row | {
            "phase": "decode",
            "context": depth,
            "new_tokens": generated,
            "latency_ms": milliseconds / generated,
        }
    return row | {
        "phase": "mixed" if generated else "prefill",  # Mixed is a prompt and its answer, timed as one.
        "context": prompt,
        "new_tokens": generated or None,
        "extra_args": f"n_depth={depth}" if depth else None,
        "latency_ms": milliseconds,
    }


def _plain(value: Any) -> str:
    """The formats write truth in different ways."""
    text = str(value).strip()
    return {"true": "1", "false": "0"}.get(text.lower(), text)


def _device(test: Mapping[str, Any]) -> str:
    listed = str(test.get("backends") or "").lower().split(",")
    listed += [name for name in _OLD_BACKENDS if _plain(test.get(name, 0)) == "1"]
    gpu = next((name.strip() for name in listed if name.strip() not in _ON_THE_CPU), None)
    # A table without that column had its default, which puts every layer on the GPU.
    is_used = _plain(test.get("n_gpu_layers")) != "0" and test.get("devices") != "none"
    return {"mtl": "metal"}.get(gpu, gpu) if gpu and is_used else "cpu"


def _markdown(text: str) -> Iterator[dict[str, Any]]:
    for part, build in zip(*[iter([*re.split(r"(?m)^build: (\w+).*$", text), None])] * 2, strict=True):
        header: list[str] = []
        for line in (part or "").splitlines():
            cells = cells_of(line)
            if set(cells) >= _OF_ITS_TABLE:
                header = [_COLUMNS.get(cell, cell) for cell in cells]
            elif (
                header
                and len(cells) == len(header)
                and re.search(r"(pp|tg) ?\d", cells[header.index("test")])
            ):
                test: dict[str, Any] = dict(zip(header, cells, strict=True))
                counts = dict(re.findall(r"(pp|tg|d) ?(\d+)", test.pop("test")))
                size = re.fullmatch(r"([\d.]+) ([MG]iB)", test.get("model_size", ""))
                yield test | {
                    "n_prompt": counts.get("pp"),
                    "n_gen": counts.get("tg"),
                    "n_depth": counts.get("d"),
                    "avg_ts": test["avg_ts"].split()[0],
                    "model_size": float(size[1]) * _UNITS[size[2]] if size else None,
                    **({"build_commit": build} if build else {}),
                }


def _csv(text: str) -> Iterator[dict[str, Any]]:
    """Runs that were appended to one file each bring their header."""
    header: list[str] = []
    for line in text.splitlines():
        if "avg_ts" in line and (separator := re.search("[,;\t]", line)):
            delimiter = separator[0]
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter))]
            header = names if set(names) >= _NEEDED else []
        elif (
            header
            and len(cells := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])) > 2
        ):
            if len(cells) == len(header):
                # A spreadsheet's sum or empty row names no model.
                if (test := dict(zip(header, cells, strict=True))).get("model_type", any(cells)):
                    yield test
            elif line.startswith('"') or cells[1].isdigit():  # The second is the build's number.
                raise ValueError(f"a row of {len(header)} cells")


def _sql(text: str) -> Iterator[dict[str, Any]]:
    for names, values in _INSERT.findall(text):
        yield dict(zip(names.split(", "), values.split("', '"), strict=True))


def _json(text: str) -> Iterator[dict[str, Any]]:
    return (json.loads(found) for found in _OBJECT.findall(text))


def _read_text(path: Path, text: str) -> list[Keys] | None:
    for read in (_json, _sql, _markdown, _csv) if "avg_ts" in text or "t/s" in text else ():
        if tests := [test for test in read(text) if test.keys() >= _NEEDED]:
            return [read_test(path, test) for test in tests]
    return None


def _read_object(path: Path, test: dict[str, Any]) -> list[Keys] | None:
    return [read_test(path, test)] if test.keys() >= _NEEDED else None


READER = Reader("llama-bench", _read_object, _read_text, _OF_ITS_TABLE)
