"""Holds the figures of `serve` against `generate`, or against the wall clock on the same token streams."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import ovbench
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.variant import Variant
from ovbench.engines.genai.pipeline import Pipeline
from ovbench.engines.serving.traffic import Ask, Event, Traffic
from ovbench.results.schema import Round
from ovbench.results.serving import Load
from ovbench.results.statistics import paired_speedup

CONTEXT, NEW_TOKENS, WAVES = 512, 32, 6
Figures = dict[str, Any]


class Stamped(Pipeline):
    """Notes when each request is sent, and when each of its tokens arrives."""

    def __init__(self, *arguments: Any, **scheduling: int) -> None:
        super().__init__(*arguments, **scheduling)
        self.streams: dict[int, list[float]] = {}

    def add(self, request: int, ask: Ask) -> None:
        self.streams[request] = [time.time()]
        super().add(request, ask)

    def step(self) -> list[Event]:
        for event in (events := super().step()):
            self.streams[event.request] += [time.time()] * len(event.tokens)
        return events


def streams(options: argparse.Namespace, scratch: Path) -> tuple[Figures, Figures]:
    variant, users = Variant.open(options.variant), options.users
    graphs, blocks = (
        GraphSet.open(variant, options.kernel, None, scratch),
        users * (CONTEXT + NEW_TOKENS) // 16,
    )
    pipeline = Stamped(graphs.graph("stateful").xml, graphs.library, variant.config, {}, num_kv_blocks=blocks)
    traffic = Traffic(pipeline, lambda _: Ask(random.choices(range(256), k=CONTEXT), NEW_TOKENS), users)
    traffic.warm()
    start = time.time()
    traffic.time_slice(WAVES * users)
    end = time.time()
    traffic.drain()
    pipeline.cancel_all()
    every = pipeline.streams.values()
    counted = [times for times in every if start < times[0] <= end]
    return Load(users, [Round(phases={}, served=traffic.served())], None).figures(), {
        "tokens_per_s": sum(start < at <= end for times in every for at in times[1:]) / (end - start),
        "ttft_ms": 1000 * statistics.median(times[1] - times[0] for times in counted),
        "tpot_ms": 1000 * statistics.median((times[-1] - times[1]) / (NEW_TOKENS - 1) for times in counted),
    }


def generate(options: argparse.Namespace, scratch: Path) -> tuple[Figures, Figures]:
    shared = {"kernel": options.kernel, "results": scratch, "rounds": 1}
    flags = {
        "serve": {"users": 1, "requests": 4, "seconds": 0},
        "generate": {"seconds": 2},
    }
    rows = {
        workload: ovbench.run(options.variant, workload=workload, **flags[workload], **shared)
        for workload in random.sample(list(flags), 2)
    }
    (served,), (prefill, decode) = rows["serve"], rows["generate"]
    return served, {"ttft_ms": prefill["latency_ms"], "tpot_ms": 1000 / decode["mean_tokens_per_s"]}


def main() -> None:
    parser, checks = argparse.ArgumentParser(description=__doc__), {"generate": generate, "streams": streams}
    parser.add_argument("check", choices=checks)
    parser.add_argument("variant", type=Path)
    parser.add_argument("--kernel", default="stock")
    parser.add_argument("--users", type=int, default=4, help="For streams.")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        pairs = [checks[options.check](options, Path(scratch)) for _ in range(options.runs)]
    for key in pairs[0][1]:
        ours, theirs = ([pair[side][key] for pair in pairs] for side in (0, 1))
        ratio = "{:.3f} ({:.3f}-{:.3f})".format(*paired_speedup(ours, theirs))
        print(f"{key}: {statistics.median(ours):.1f}, and over the other {ratio}")


if __name__ == "__main__":
    main()
