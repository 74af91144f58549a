"""Checks the measuring method itself.

verdicts: times a variant against a copy of itself, and counts the runs whose interval misses 1.
engines:  times the `openvino` loop against a bare `infer` loop, benchmark_app and openvino-genai.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import ovbench
from ovbench.engines.looping import wall_clock
from ovbench.engines.workloads import random_prompt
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


@contextlib.contextmanager
def bursty_load() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BURSTS]) as load:
        os.sched_setaffinity(load.pid, [min(os.sched_getaffinity(0))])
        try:
            yield
        finally:
            load.kill()


def verdicts(options: argparse.Namespace, scratch: Path) -> None:
    copies = [shutil.copytree(options.variant, scratch / name, symlinks=True) for name in ("a", "b")]
    case = {
        "engine": "openvino",
        "workload": "generate",
        "kernel": "stock",
        "context": options.context,
        "seconds": 0,
    }
    for name, load in (("quiet", contextlib.nullcontext), ("bursty load on one core", bursty_load)):
        with load():
            rows = [ovbench.run(copies, results=scratch / "results", **case)[-1] for _ in range(options.runs)]
        false = sum(not row["speedup_low"] <= 1 <= row["speedup_high"] for row in rows)
        warned = sum("busy" in (row["warnings"] or "") for row in rows)
        print(
            f"{name}: {false} false verdicts in {options.runs} runs; {warned} warned of a busy machine",
            flush=True,
        )


def engines(options: argparse.Namespace, scratch: Path) -> None:
    import openvino as ov
    import openvino_genai as genai

    from ovbench.engines.openvino.generator import Loaded, OpenVinoGenerator

    variant = Variant.open(options.variant)
    model = Loaded.from_file(
        ov.Core(), GraphSet.open(variant, "stock", None, scratch).graph("stateful").xml, SETTINGS
    )
    generator, prompt = OpenVinoGenerator(model), random_prompt(variant.vocabulary, 1, options.context)
    subprocess.run(
        [sys.executable, "-m", "ovbench", "export", options.variant, "--out", scratch / "export"],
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
        return ovbench.run(options.variant, rounds=1, seconds=0, results=scratch / "results", **case)[-1][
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
    parser.add_argument("check", choices=("verdicts", "engines"))
    parser.add_argument("variant", type=Path)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--context", type=int, default=512)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        {"verdicts": verdicts, "engines": engines}[options.check](options, Path(scratch))


if __name__ == "__main__":
    main()
