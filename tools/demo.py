"""Decides what to deploy of a small chat model, and exports it. The budgets are small, to save time."""

import shlex
import subprocess
import sys

import ovbench

PAGE = "results/decision.html"


def main() -> None:
    decision = ovbench.recommend(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        recipe="int8,w8a8",
        max_perplexity_increase="5%",
        set={"calibration.samples": 8},
        windows=4,
        time_budget=75,
        output=PAGE,
    )
    print(decision.render())
    if not decision.export_command:
        sys.exit(1)
    exporting = [sys.executable, "-m", *shlex.split(decision.export_command)]
    folder = subprocess.run(exporting, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    print(f"That export is done: the model is in {folder}, with its README.")
    print(f"The decision's page is {PAGE}.")


if __name__ == "__main__":
    try:
        main()
    except ovbench.OvbenchError as error:
        sys.exit(f"error: {error}")
