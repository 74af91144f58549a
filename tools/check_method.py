"""Checks the measuring method itself.

verdicts: times a variant against a copy of itself, quiet and under load, and counts the false verdicts.
slowdown: times a made-up model against one with 33 layers for its 32, and counts how often that is found.
scripts:  holds each row's latency against its script, run alone. For a GGUF file, that needs llama-bench.
speed:    times the whole command with its defaults, and prints its widest intervals.
"""

import argparse
import contextlib
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ovbench
from ovbench.reporting.formats import renderer
from ovbench.results.fields import Row, known
from ovbench.results.speedups import paired_ratio, verdict
from ovbench.results.statistics import paired_speedup
from ovbench.results.store import load_records

BURSTS = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0.2, 2)
    while time.monotonic() < end: pass
    time.sleep(random.uniform(0.2, 2))
"""
DEEP_CARD = """config: {model_type: llama, hidden_size: 256, intermediate_size: 1024, num_hidden_layers: %d,
  num_attention_heads: 4, vocab_size: 256}"""


@contextlib.contextmanager
def bursty_load() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BURSTS]) as load:
        os.sched_setaffinity(load.pid, [min(os.sched_getaffinity(0))])
        try:
            yield
        finally:
            load.kill()


def decoding_row(targets: list[Path], options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    case = {
        "workload": "generate",
        "kernel": "stock",
        "context": options.context,
        "precision": options.precision,
    }
    return ovbench.run(targets, results=scratch / "results", baseline="a", **case)[-1]


def half_width(row: dict[str, Any]) -> float:
    return math.sqrt(row["speedup_high"] / row["speedup_low"]) - 1


def verdicts(options: argparse.Namespace, scratch: Path) -> None:
    copies = [shutil.copytree(options.target, scratch / name, symlinks=True) for name in ("a", "b")]
    every = []
    for name, load in (("quiet", contextlib.nullcontext), ("bursty load on one core", bursty_load)):
        with load():
            rows = [decoding_row(copies, options, scratch) for _ in range(options.runs)]
        every += rows
        missed = sum(not row["speedup_low"] <= 1 <= row["speedup_high"] for row in rows)
        print(
            f"{name}: {dict(Counter(row['verdict'] for row in rows))}; {missed} intervals miss 1; "
            f"median interval {statistics.median(map(half_width, rows)):.1%}; "
            f"{sum('busy' in (row['warnings'] or '') for row in rows)} warned of a busy machine; "
            f"the ratios deviate by {statistics.stdev(math.log(row['speedup']) for row in rows):.1%}",
            flush=True,
        )
    print(f"all {len(every)}: median interval {statistics.median(map(half_width, every)):.1%}")


def slowdown(options: argparse.Namespace, scratch: Path) -> None:
    variants = []
    for name, layers in (("a", 32), ("b", 33)):
        (scratch / "deep.yaml").write_text(DEEP_CARD % layers)
        variants += ovbench.compress(scratch / "deep.yaml", "fp32", name=name, out=scratch)
    ratios = defaultdict(list)
    for run in range(options.runs):  # Rows give no speed-up between two models, but their turns are paired.
        decoding_row(variants, options, folder := scratch / str(run))
        results = {record.result.case.variant: record.result for record in load_records([folder / "results"])}
        for phase in ("prefill", "decode"):
            ratios[phase].append(known(paired_ratio(results["a"], results["b"], phase)))
    for phase, found in ratios.items():
        longer = statistics.geometric_mean(1 / ratio.value for ratio in found) - 1
        print(f"{phase}: 33 layers take {longer:.1%} longer than 32:", dict(Counter(map(verdict, found))))


def latencies_alone(row: dict[str, Any]) -> tuple[float, float]:
    """Of the prompt and of a token, as the row's script prints them."""
    output = subprocess.check_output(["bash", row["script"]], text=True, stderr=subprocess.DEVNULL)
    if row["engine"] == "llama.cpp":
        prompt_rate, token_rate = map(float, re.findall(r"([\d.]+) ±", output))
        return 1000 * row["context"] / prompt_rate, 1000 / token_rate
    phases = json.loads(output)["phases"]
    return tuple(statistics.median(phases[name]["latencies_ms"]) for name in ("prefill", "decode"))


def scripts(options: argparse.Namespace, scratch: Path) -> None:
    times = defaultdict(list)
    for _ in range(options.runs):
        case = {"workload": "generate", "context": options.context, "rounds": 1}
        rows = ovbench.run(options.target, results=scratch / "results", **case)
        for prefill, decode in zip(rows[::2], rows[1::2], strict=True):
            for row, alone in zip((prefill, decode), latencies_alone(decode), strict=True):
                times[row["variant"], row["kernel"], row["phase"]].append((row["latency_ms"], alone))
                times["all", "", row["phase"]].append((row["latency_ms"], alone))
    for name, pairs in sorted(times.items()):
        print(
            *name,
            "by turns over alone: {:.3f} ({:.3f}-{:.3f})".format(*paired_speedup(*zip(*pairs, strict=True))),
        )


def speed(options: argparse.Namespace, scratch: Path) -> None:
    for _ in range(options.runs):
        started = time.monotonic()
        command = [sys.executable, "-m", "ovbench", "run", options.target, "--format", "json", *options.flags]
        rows = json.loads(subprocess.check_output([*command, "--results", scratch / "results"]))
        widest = {row["phase"]: half_width(row) for row in sorted(rows, key=half_width)}
        print(
            f"{time.monotonic() - started:.0f} s;",
            *(f"{phase} {width:.1%}" for phase, width in widest.items()),
        )
        print(renderer("markdown", details=True)([Row(**row) for row in rows]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    checks = {check.__name__: check for check in (verdicts, slowdown, scripts, speed)}
    parser.add_argument("check", choices=checks)
    parser.add_argument(
        "target", type=Path, nargs="?", help="A variant; for scripts and speed, a model folder."
    )
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--precision", help="For verdicts and slowdown.")
    options, options.flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        checks[options.check](options, Path(scratch))


if __name__ == "__main__":
    main()
