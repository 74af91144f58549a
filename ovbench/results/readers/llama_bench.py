"""llama-bench's JSON."""

import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovbench.results.fields import Row
from ovbench.results.readers.common import Reader, blank_row, model_name

_TYPE = re.compile(r"[-._ ]((?:I?Q\d|TQ\d|B?F(?:16|32)|MXFP4)\w*)", re.IGNORECASE)
_BLAS = re.compile(r"^(MKL|OpenBLAS|BLIS|BLAS|NVPL|Accelerate), ")  # Such builds list it as a CPU.


def read_test(path: Path, test: Mapping[str, Any]) -> Row:
    prompt, generated, depth = test["n_prompt"], test["n_gen"], test.get("n_depth", 0)
    file = model_name(str(test.get("model_filename") or test.get("model_type"))).removesuffix(".gguf")
    stored = [*_TYPE.finditer(f" {test.get('model_type')}"), *_TYPE.finditer(file)]
    backends = str(test.get("backends") or ("CUDA" if test.get("cuda") else "CPU")).lower().split(",")[0]
    on_gpu = bool(test.get("gpu_info") and test.get("n_gpu_layers")) and backends not in ("cpu", "blas")
    milliseconds = statistics.median(test.get("samples_ns") or [test["avg_ns"]]) / 1e6
    row = blank_row(path, "llama-bench") | {
        "model": _TYPE.split(file)[0].removesuffix("-hf"),
        "variant": stored[-1][1].upper() if stored else "unknown",
        "tool_version": test.get("build_commit"),
        "device": backends if on_gpu else "cpu",
        "gpu": test["gpu_info"] if on_gpu else None,
        "machine": _BLAS.sub("", test.get("cpu_info") or "") or None,
        "workload": "generate",
        "batch": 1,
        "threads": test.get("n_threads"),
        "kv_dtype": test.get("type_k"),
        "attention": "flash" if test.get("flash_attn") else None,
        "weight_bytes": test.get("model_size"),
        "tokens_per_s": float(test["avg_ts"]),
    }
    if prompt and (
        generated or depth
    ):  # A prompt and its answer timed as one, or a prompt on a filled cache.
        return row | {
            "phase": "mixed",
            "context": depth + prompt,
            "new_tokens": generated or None,
            "latency_ms": milliseconds,
        }
    if prompt:
        return row | {"phase": "prefill", "context": prompt, "latency_ms": milliseconds}
    return row | {
        "phase": "decode",
        "context": depth,
        "new_tokens": generated,
        "latency_ms": milliseconds / generated,
    }


def _read_object(path: Path, test: dict[str, Any]) -> list[Row] | None:
    return [read_test(path, test)] if {"avg_ts", "n_prompt", "n_gen"} <= test.keys() else None


READER = Reader("llama-bench", _read_object)
