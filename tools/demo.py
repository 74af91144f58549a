"""Decides what to deploy of a small chat model, and exports it. The budgets are small, to save time."""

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
    if not decision.best:
        sys.exit(1)
    folder = ovbench.export(decision.folder, kernel=decision.best["kernel"], force=True)
    print(f"The model to deploy is in {folder}, with its README. The decision's page is {PAGE}.")


if __name__ == "__main__":
    try:
        main()
    except ovbench.OvbenchError as error:
        sys.exit(f"error: {error}")
