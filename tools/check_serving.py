"""Holds the figures of `serve` against `generate`, and against a client that times the streams itself."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ovbench
from ovbench.results.statistics import paired_speedup

CONTEXT, NEW_TOKENS = 512, 32


def client(folder: Path, users: int, requests: int) -> dict[str, float]:
    """A thread for each user, on the wall clock, beside one that steps the pipeline."""
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    scheduler, libraries = genai.SchedulerConfig(), list(map(str, folder.glob("*.so")))
    scheduler.num_kv_blocks = users * (CONTEXT + NEW_TOKENS) // 32 + users
    model = folder / "batching" if libraries else folder
    settings = {"PERFORMANCE_HINT": "LATENCY", "KV_CACHE_PRECISION": "f16"} | (
        {"extensions": libraries} if libraries else {}
    )
    pipeline = genai.ContinuousBatchingPipeline(model, genai.Tokenizer(folder), scheduler, "CPU", **settings)
    config, streams = pipeline.get_config(), []
    config.ignore_eos, config.do_sample = True, False

    def use(user: int) -> None:
        for turn in range(3 + requests // users):
            own = genai.GenerationConfig(
                ignore_eos=True, max_new_tokens=NEW_TOKENS if turn else 1 + NEW_TOKENS * user // users
            )
            prompt, times = ov.Tensor(np.random.randint(1000, size=(1, CONTEXT))), [time.perf_counter()]
            handle = pipeline.add_request(1000 * turn + user, prompt, own)
            while len(times) <= own.max_new_tokens:
                tokens = sum(len(part.generated_ids) for part in handle.read().values())
                times += [time.perf_counter()] * tokens
            streams.append((turn, times))

    with ThreadPoolExecutor(users) as pool:
        working = [pool.submit(use, user) for user in range(users)]
        while not all(own.done() for own in working):
            time.sleep(0.0002)  # The users' threads send their next requests.
            if pipeline.has_non_finished_requests():
                pipeline.step()
    counted = [times for turn, times in streams if 2 <= turn < 2 + requests // users]
    start, end = (
        min(times[0] for turn, times in streams if turn == own) for own in (2, 2 + requests // users)
    )
    return {
        "tokens_per_s": sum(start < at <= end for _, times in streams for at in times[1:]) / (end - start),
        "ttft_ms": 1000 * statistics.median(times[1] - times[0] for times in counted),
        "tpot_ms": 1000 * statistics.median((times[-1] - times[1]) / (NEW_TOKENS - 1) for times in counted),
    }


def show(name: str, ours: list[float], theirs: list[float]) -> None:
    ratio = paired_speedup(ours, theirs)
    print(
        f"{name}: {statistics.median(ours):.1f}, and over the other {ratio.value:.3f} "
        f"({ratio.low:.3f}-{ratio.high:.3f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("generate", "streams", "client"))
    parser.add_argument("variant", type=Path)
    parser.add_argument("--kernel", default="stock")
    parser.add_argument("--users", type=int, default=4)
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    if given.check == "client":
        return print(json.dumps(client(given.variant, given.users, 4 * given.users)))
    with tempfile.TemporaryDirectory() as scratch:
        shared = {"kernel": given.kernel, "results": scratch, "seconds": 0, "rounds": 1}

        def serve() -> dict[str, float]:
            users = 1 if given.check == "generate" else given.users
            return ovbench.run(given.variant, workload="serve", users=users, requests=4 * users, **shared)[0]

        def other() -> dict[str, float]:
            if given.check == "generate":
                prefill, decode = ovbench.run(
                    given.variant, workload="generate", engine="openvino", **shared | {"seconds": 2}
                )
                return {"ttft_ms": prefill["latency_ms"], "tpot_ms": 1000 / decode["mean_tokens_per_s"]}
            command = [
                sys.executable,
                __file__,
                "client",
                Path(scratch, "export"),
                "--users",
                str(given.users),
            ]
            return json.loads(subprocess.check_output(command))

        if given.check == "streams":
            ovbench.export(given.variant, kernel=given.kernel, out=Path(scratch, "export"), results=scratch)
        found = {serve: [], other: []}
        for _ in range(given.runs):
            for measure in random.sample(list(found), 2):
                found[measure].append(measure())
    for key in found[other][0]:
        show(key, *([own[key] for own in side] for side in found.values()))


if __name__ == "__main__":
    main()
