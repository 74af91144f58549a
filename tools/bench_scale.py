"""Times sweeps and reports at 10,000 cases, and a checksum, on made-up files in a scratch folder."""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ovbench.results.schema import Round, Samples
from ovbench.sweeping.journal import Journal
from ovbench.sweeping.plan import groups_of
from ovbench.sweeping.running import open_sweep
from ovbench.sweeping.worker import SweepWorker
from ovbench.system.checksums import checksum

SWEEP = f"""
models: [tiny-llama, qwen2.5-0.5b, qwen2.5-1.5b, qwen2.5-3b]
recipes: [fp16, int8, int4, nf4, w8a8]
input_lengths: {list(range(8, 808, 8))}
batch_sizes: [1, 2, 3, 4, 5]
"""


def measure(name: str, folder: Path, *arguments: str) -> None:
    started = time.perf_counter()
    command = [sys.executable, "-m", "ovbench", *arguments]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, name
    print(
        f"| {name} | {time.perf_counter() - started:.1f} | {usage.ru_maxrss * 1024 / 1e6:.0f} |", flush=True
    )


def finish_sweep(folder: Path) -> None:
    def samples(count: int) -> Samples:
        return Samples(
            latencies_ms=[random.uniform(9, 11) for _ in range(count)], passes=count, tokens_per_s=100
        )

    plan, _ = open_sweep(folder / "sweep.yaml", results=folder / "results", out=folder / "models")
    journal, worker = Journal(plan), SweepWorker(plan.settings, plan.keywords, {}, plan.defaults)
    for group in (group for groups in groups_of(plan.entries).values() for group in groups):
        attempt = journal.new_attempt()
        for entry in group:
            record = worker.ended(entry, attempt, "ok", None)
            record.result.subject.fingerprint = entry.variants.name
            record.result.rounds = [
                Round(phases={"prefill": samples(1), "decode": samples(31)}, log="x" * 8000) for _ in range(3)
            ]
            record.save()
        attempt.path.rename(journal.folder / attempt.run)


def copy_results(folder: Path, count: int) -> None:
    """All of one case, so that each could be the baseline of every other."""
    result = next(folder.glob("results/*/*/*/*.json")).read_bytes()
    (folder / str(count)).mkdir()
    for index in range(count):
        (folder / str(count) / f"{index}.json").write_bytes(result)


def time_checksum(path: Path) -> None:
    block = os.urandom(10**8)
    with path.open("wb") as file:
        for _ in range(70):
            file.write(block)
        os.fsync(file.fileno())
    started = time.perf_counter()
    checksum(path)
    print(f"| verifying 7 GB in the page cache | {time.perf_counter() - started:.1f} | |")


def repeat_rows(sample: Path, output: Path) -> None:
    csv.field_size_limit(1 << 26)
    with sample.open(newline="") as source, output.open("w", newline="") as target:
        header, *rows = csv.reader(source)
        csv.writer(target).writerows([header, *(rows[index % len(rows)] for index in range(10_000))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llm_perf", type=Path, help="A CSV file of LLM-Perf, whose rows are repeated.")
    sample = parser.parse_args().llm_perf
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "sweep.yaml").write_text(SWEEP)
        repeat_rows(sample, folder / "perf.csv")
        print("| work | seconds | MB |\n|---|--:|--:|")
        for name in ("table", "json", "html"):
            size = (folder / "perf.csv").stat().st_size / 1e6
            measure(f"{size:.0f} MB of LLM-Perf as {name}", folder, "report", "perf.csv", "--format", name)
        measure("planning `release`", folder, "sweep", "release", "--dry-run")
        measure("planning 10,000 cases", folder, "sweep", "sweep.yaml", "--dry-run")
        finish_sweep(folder)
        measure("resuming them when finished", folder, "sweep", "sweep.yaml")
        for count in (500, 5000):
            copy_results(folder, count)
            measure(f"a report of {count:,} results", folder, "report", str(count))
        time_checksum(folder / "weights.bin")


if __name__ == "__main__":
    main()
