"""Checks the measuring method itself.

verdicts: times a variant against a copy of itself, quiet and under load, and counts the false verdicts.
slowdown: times a made-up model against one with 33 layers for its 32, and counts how often that is found.
scripts:  holds each row's latency against its script, run alone. For a GGUF file, that needs llama-bench.
engines:  times the `openvino` loop against a bare `infer` loop, benchmark_app and openvino-genai.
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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ovbench
from ovbench.engines.looping import wall_clock
from ovbench.engines.workloads import random_prompt
from ovbench.reporting.formats import renderer
from ovbench.results.benchmark_app_log import parse_log
from ovbench.results.statistics import paired_speedup
from ovbench.runtime.graph_set import GraphSet
from ovbench.runtime.variant import Variant

BURSTS = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0.2, 2)
    while time.monotonic() < end: pass
    time.sleep(random.uniform(0.2, 2))
"""
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"}
NEW_TOKENS = 32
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
    rows = [decoding_row(variants, options, scratch) for _ in range(options.runs)]
    longer = statistics.geometric_mean(1 / row["speedup"] for row in rows) - 1
    print(f"33 layers take {longer:.1%} longer than 32:", dict(Counter(row["verdict"] for row in rows)))


def latencies_alone(row: dict[str, Any]) -> tuple[float, float]:
    """Of the prompt and of a token, as the row's script prints them."""
    output = subprocess.check_output(["bash", row["script"]], text=True, stderr=subprocess.DEVNULL)
    if row["engine"] == "llama.cpp":
        prompt_rate, token_rate = map(float, re.findall(r"([\d.]+) ±", output))
        return 1000 * row["context"] / prompt_rate, 1000 / token_rate
    prompt, sequence = map(parse_log, output.split("[Step 1/11]")[1:])
    last, _, _, *earlier = sequence.group_medians_ms
    return prompt.median_ms, statistics.median([*earlier, last])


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
        print(renderer("markdown", details=True)(rows), flush=True)


def engines(options: argparse.Namespace, scratch: Path) -> None:
    import openvino as ov
    import openvino_genai as genai

    from ovbench.engines.openvino.generator import Loaded, OpenVinoGenerator

    variant = Variant.open(options.target)
    model = Loaded.from_file(
        ov.Core(), GraphSet.open(variant, "stock", None, scratch).graph("stateful").xml, SETTINGS
    )
    generator, prompt = OpenVinoGenerator(model), random_prompt(variant.vocabulary, 1, options.context)
    subprocess.run(
        [sys.executable, "-m", "ovbench", "export", options.target, "--out", scratch / "export"],
        check=True,
        capture_output=True,
    )
    pipeline = genai.LLMPipeline(scratch / "export", "CPU", ATTENTION_BACKEND="SDPA", **SETTINGS)

    def bare_step() -> float:
        generator.feed_last_token()
        return wall_clock(lambda: model.request.infer(share_outputs=True))

    def start() -> None:
        generator.reset()
        generator.prefill(prompt)

    def token_by_token() -> tuple[float, ...]:
        """Alternating within one generation, as a difference of 2% drowns in the drift between two."""
        start()
        times = [(wall_clock(generator.decode), bare_step()) for _ in range(NEW_TOKENS)]
        return tuple(map(statistics.median, zip(*times, strict=True)))

    def in_genai() -> float:
        done = pipeline.generate(
            ov.Tensor(prompt), max_new_tokens=NEW_TOKENS, ignore_eos=True, do_sample=False
        )
        return float(np.median(done.perf_metrics.raw_metrics.m_durations[1:])) / 1000

    def in_engine(engine: str) -> float:
        case = {"engine": engine, "workload": "generate", "kernel": "stock", "context": options.context}
        return ovbench.run(options.target, rounds=1, seconds=0, results=scratch / "results", **case)[-1][
            "latency_ms"
        ]

    def in_loop() -> float:
        start()
        return statistics.median(wall_clock(generator.decode) for _ in range(NEW_TOKENS - 1))

    def alternating(
        ours: Callable[[], float], theirs: Callable[[], float], runs: int
    ) -> list[tuple[float, ...]]:
        return [(ours(), theirs()) if run % 2 else (theirs(), ours())[::-1] for run in range(runs)]

    both_engines = (lambda: in_engine("openvino"), lambda: in_engine("benchmark_app"))
    pairs = {
        "a bare infer loop": [token_by_token() for _ in range(options.runs)],
        "openvino-genai": alternating(in_loop, in_genai, options.runs),
        "benchmark_app": alternating(*both_engines, max(2, options.runs // 4)),
    }
    for name, times in pairs.items():
        ratio = paired_speedup(*zip(*times, strict=True))
        print(
            "A token in the loop takes {:.3f} ({:.3f}-{:.3f}) times as long as in".format(*ratio),
            name,
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    checks = {check.__name__: check for check in (verdicts, slowdown, scripts, engines, speed)}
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
