"""Builds and measures a model from nothing, and prints the figures of docs/figures.md."""

import argparse
import statistics
import subprocess
import sys
import time


def seconds_of(*arguments: str, quiet: bool = False) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "ovbench", *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL if quiet else None)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--calibration", default="wikitext2")
    parser.add_argument("--data", default="wikitext2")
    parser.add_argument("--rounds", default="5")
    options = parser.parse_args()
    figures = {"--help": statistics.median(seconds_of("--help", quiet=True) for _ in range(9))}
    compress = ("compress", options.source, "--force", "--calibration", options.calibration, "--recipe")
    for recipes in ("fp32,w8a8", "w8a8-sparse70"):
        figures[f"building {recipes}"] = seconds_of(*compress, recipes, quiet=True)
    measure = ("--recipe", "fp32,w8a8,w8a8-sparse70", "--rounds", options.rounds, "--format", "markdown")
    figures["measuring"] = seconds_of("run", options.source, *measure, "--eval", "--data", options.data)
    print("\n| work | seconds |\n|---|--:|")
    for work, seconds in figures.items():
        print(f"| {work} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
