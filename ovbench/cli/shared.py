"""Flags and printing that several commands share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ovbench.console import say


def several(text: str, metavar: str) -> Any:
    """A flag that repeats, or takes a comma-separated list."""
    return Option(help=text, metavar=f"{metavar},...", show_default=False)


Several = list[str] | None
Targets = Annotated[
    list[str], Argument(metavar="TARGET...", help="Variants, model folders, OpenVINO LLM folders or sources.")
]
VariantFolder = Annotated[Path, Argument(metavar="VARIANT", help="A variant, or an OpenVINO LLM folder.")]
Recipes = Annotated[Several, several("Only these variants; missing ones are built.", "RECIPE")]
Kernels = Annotated[
    Several, several("stock (OpenVINO's) or sparse (ours).  [default: both for a sparse variant]", "KERNEL")
]
Models = Annotated[Path, Option("--out", metavar="DIR", help="Where variants are kept.")]
Results = Annotated[Path, Option("--results", metavar="DIR", help="Where results and scripts go.")]
Calibration = Annotated[
    str | None, Option(metavar="FILE|wikitext2", help="Text to calibrate on.  [default: wikitext2]")
]
Overrides = Annotated[
    Several,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a recipe key (calibration.samples=8), or cut the model (model.layers=2).",
    ),
]
Data = Annotated[str | None, Option(metavar="FILE|wikitext2", help="Text to score on.  [default: wikitext2]")]
Window = Annotated[int | None, Option(metavar="N", help="Tokens in a scored window.  [default: 512]")]
Windows = Annotated[int | None, Option(metavar="N", help="Windows to score.  [default: 16]")]
Baseline = Annotated[
    str | None, Option(metavar="VARIANT", help="Speed-ups are against this.  [default: the least compressed]")
]
Int8Form = Annotated[
    str | None,
    Option(
        metavar="FORM",
        help="matmul or convolution, for generate.  [default: convolution on CPUs with AVX2 alone]",
    ),
]
Format = Annotated[str, Option("--format", metavar="FORMAT", help="table, markdown, csv, json or html.")]
Devices = Annotated[Several, several("cpu or cuda, for torch.  [default: cpu]", "DEVICE")]
Dtypes = Annotated[
    Several, several("fp32, fp16 or bf16, for torch.  [default: fp16 on CUDA, else fp32]", "TYPE")
]
Rounds = Annotated[int, Option(metavar="N", help="How often the variants alternate.")]
Precision = Annotated[
    str | None, Option(metavar="PERCENT", help="Add rounds until the 95% intervals are this tight.")
]
MaxIncrease = Annotated[
    str | None, Option(metavar="PERCENT", help="Exit 1 when perplexity is further above the source's.")
]
Reference = Annotated[bool, Option(help="Run the source too, for KL divergence and agreement.")]
Tasks = Annotated[Several, several("lm-eval's tasks or groups, or JSONL files of questions.", "TASK")]
Limit = Annotated[float | None, Option(metavar="N", help="Questions of each task, or below 1 their share.")]
Fewshot = Annotated[
    int | None, Option(metavar="N", help="Examples before a question.  [default: the task's]")
]
BatchSize = Annotated[str, Option(metavar="N|auto", help="Questions at once.")]
MaxModelLength = Annotated[
    int | None, Option(metavar="N", help="Tokens that a task may use.  [default: the model's]")
]
AddBos = Annotated[bool, Option("--add-bos-token", help="Start each question with the BOS token.")]
Revision = Annotated[str | None, Option(metavar="BRANCH", help="A branch, tag or commit on the Hub.")]
Sockets = Annotated[Several, several("Pin CPUs and memory to this many sockets.", "N")]
TimeLimit = Annotated[float | None, Option(metavar="SECONDS", help="A case that takes longer fails.")]
Synthetic = Annotated[
    bool,
    Option("--synthetic", help="Make seeded weights from the config alone: for timing, not for quality."),
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
]


def print_measured(measure: Callable[..., list[dict[str, Any]]], flags: dict[str, Any]) -> None:
    """Call `run` or `evaluate` with a command's flags, and print the rows. A failed case exits 1."""
    from ovbench.report.formats import renderer

    render = renderer(flags["output_format"])
    rows = measure(**{name: value for name, value in flags.items() if name != "output_format"})
    sys.stdout.write(render(rows))
    # A perplexity with nothing to hold it against does not pass the gate either.
    over = [row for row in rows if row["perplexity"] and row["degraded"] is not False]
    if over and flags.get("max_perplexity_increase"):
        names = ", ".join(dict.fromkeys(row["variant"] for row in over))
        say(
            f"error: {names} cannot be shown to stay within --max-perplexity-increase "
            f"{flags['max_perplexity_increase']}."
        )
        raise Exit(1)
    if any(row["status"] == "failed" for row in rows):
        raise Exit(1)
