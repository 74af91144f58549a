"""Holds an export's server against other measurements.

speed: its tokens/s through HTTP over those of the `serve` workload, by turns.
guidellm: ovbench's figures for it over GuideLLM's, by turns.
memory: its memory over many requests, with disconnects and bad ones among them.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp
import psutil

import ovbench
from ovbench.results.statistics import paired_speedup
from ovbench.system.scratch import scratch_folder

Figures = dict[str, Any]
_LONG = {"max_tokens": 400, "ignore_eos": True}


def by_turns(options: argparse.Namespace, url: str, other: Callable[..., Figures], keys: list[str]) -> None:
    for users in options.users:
        pairs, load = [], {"workload": "serve", "users": users, "requests": max(8, options.waves * users)}
        load["context"] = options.context
        for run in range(options.runs):
            with scratch_folder() as scratch:
                sides = [lambda: ovbench.run(url, results=scratch, **load)[0], lambda: other(scratch, load)]  # noqa: B023
                order = -1 if run % 2 else 1
                pairs.append([side() for side in sides[::order]][::order])
        for key in keys:
            ours, theirs = ([pair[side][key] for pair in pairs] for side in (0, 1))
            ratio = "{:.3f} ({:.3f}-{:.3f})".format(*paired_speedup(ours, theirs))
            print(
                f"{users} users, {key}: {statistics.median(ours):.1f}, and over the other {ratio}", flush=True
            )


def speed(options: argparse.Namespace, url: str, _: psutil.Process) -> None:
    def of_workload(scratch: Path, load: Figures) -> Figures:
        return ovbench.run(options.other, kernel=options.kernel, results=scratch, **load)[0]

    by_turns(options, url, of_workload, ["tokens_per_s", "ttft_ms", "tpot_ms"])


def guidellm(options: argparse.Namespace, url: str, _: psutil.Process) -> None:
    def of_guidellm(scratch: Path, load: Figures) -> Figures:
        users = load["users"]
        flags = {
            "backend": f"openai_http,target={url.removesuffix('/v1')},request_format=/v1/completions",
            "profile": f"concurrent,streams={users},rampup_duration=2,warmup={2 * users},cooldown={users}",
            "constraint": f"max_requests,count={load['requests'] + 3 * users}",
            "tokenizer": f"huggingface_auto,model={options.export}",
            "data": f"synthetic_text,prompt_tokens={options.context},output_tokens=32",
            "seed": f"static,value={random.randrange(1 << 30)}",
            "output": f"json,path={scratch / 'report.json'}",
        }
        words = (word for flag, value in flags.items() for word in (f"--{flag}", f"kind={value}"))
        subprocess.run([options.other, "run", "--disable-console", *words], check=True)
        metrics = json.loads((scratch / "report.json").read_text())["benchmarks"][0]["metrics"]
        return {
            "tokens_per_s": metrics["output_tokens_per_second"]["total"]["mean"],
            "ttft_ms": metrics["time_to_first_token_ms"]["successful"]["median"],
            "tpot_ms": metrics["inter_token_latency_ms"]["successful"]["median"],
        }

    by_turns(options, url, of_guidellm, ["tokens_per_s", "ttft_ms", "tpot_ms"])


def memory(options: argparse.Namespace, url: str, server: psutil.Process) -> None:
    numbers, outcomes = iter(range(1, options.requests + 1)), Counter[object]()

    async def user(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            schema = {"enum": [number]} if number % 20 == 3 else {"type": f"none{number}"}
            formed = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
            kinds = [
                _LONG | {"stream": True},
                _LONG,
                {"n": 2},
                formed,
                {"max_tokens": 10**6},
                {"seed": number},
            ]
            fields = (kinds + [{"stream": True}, {}] * 2)[number % 10]
            body = {"prompt": f"{number} is a number, and", "max_tokens": 4} | fields
            patience = aiohttp.ClientTimeout(
                total=random.uniform(0.001, 0.1) if "ignore_eos" in body else 600
            )
            try:
                async with session.post(f"{url}/completions", json=body, timeout=patience) as response:
                    await response.read()
                    outcomes[response.status] += 1
            except TimeoutError:
                outcomes["left"] += 1
            if number % (options.requests // 10) == 0:
                sizes = (f"{process.memory_info().rss / 1e6:.1f}" for process in (server, *server.children()))
                print(f"{number:,} requests: {' + '.join(sizes)} MB", flush=True)

    async def run() -> None:
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(user(session) for _ in range(16)))

    asyncio.run(run())
    print(dict(outcomes))


def main() -> None:
    checks = {check.__name__: check for check in (speed, guidellm, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("export", type=Path)
    parser.add_argument("other", nargs="?", help="The export's variant, or GuideLLM's program.")
    parser.add_argument("--kernel", default="packed")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 8])
    for flag, default in (("--runs", 4), ("--waves", 2), ("--context", 512), ("--requests", 10_000)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    command = [sys.executable, options.export / "serve.py", "--port", "0"]
    if options.check == "guidellm":  # Its processes would slow the server, so they get other CPUs.
        cpus = sorted(os.sched_getaffinity(0))
        command = ["taskset", "-c", ",".join(map(str, cpus[: len(cpus) // 2])), *command]
        os.sched_setaffinity(0, cpus[len(cpus) // 2 :])
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server, contextlib.ExitStack() as ending:
        ending.callback(server.terminate)
        url = next(found[1] for line in server.stderr if (found := re.search(r"at (http\S+)", line)))
        checks[options.check](options, url, server)


if __name__ == "__main__":
    main()
