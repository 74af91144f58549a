"""Holds the estimates of `recommend --dry-run` against real builds and timings, in a scratch folder.

A card, or a model with --synthetic, gets synthetic weights, and then its times to build are not compared.
"""

import argparse
import time
from pathlib import Path

import ovbench
from ovbench.system.scratch import scratch_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--recipe", default="int8,w4a8")
    parser.add_argument("--baseline", default="int8")
    parser.add_argument("--kernel", default="stock,packed")
    parser.add_argument("--gguf", default=[], type=lambda given: given.split(","))
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--synthetic", action="store_true")
    parser.add_argument("--out", type=Path, help="A new folder, to keep the builds in.")
    options = vars(parser.parse_args())
    kept = options.pop("out")
    source, model = options.pop("source"), {key: options[key] for key in ("set", "synthetic")}
    with scratch_folder() as scratch:
        started, folder = time.monotonic(), kept or scratch
        planned = ovbench.recommend(source, dry_run=True, force=True, out=folder, **options).rows
        print(f"The dry run took {time.monotonic() - started:.0f} s.")
        seconds = {}
        for name in dict.fromkeys(row["variant"] for row in planned):
            started, kind = time.monotonic(), "gguf" if name in options["gguf"] else "recipe"
            ovbench.compress(source, out=folder, **{kind: name}, **model)
            seconds[name] = time.monotonic() - started
        rows = ovbench.run(
            source, workload="generate", rounds=1, out=folder, results=scratch / "results", **options
        )
    measured = {(row["variant"], row["kernel"]): row for row in rows if row["phase"] == "decode"}
    print("\nEach estimate over its measurement, which stands in brackets:\n")
    print("| variant | kernel | tokens/s | first token, ms | memory, MB | disk, MB | to build, s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for estimate in planned:
        if row := measured.get((estimate["variant"], estimate["kernel"])):
            found = {key: row[key] for key in ("tokens_per_s", "ttft_ms")}
            found |= {"memory_mb": row["peak_rss_mb"], "disk_mb": row["weight_bytes"] / 1e6}
            found |= {"seconds": None if row["synthetic"] else seconds[row["variant"]]}
            cells = [
                f"{estimate[f'estimated_{key}'] / value:.2f} ({value:,.1f})" if value else ""
                for key, value in found.items()
            ]
            print(f"| {row['variant']} | {row['kernel']} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
