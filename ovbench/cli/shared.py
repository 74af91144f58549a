"""Flags and printing that several commands share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option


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
Format = Annotated[str, Option("--format", metavar="FORMAT", help="table, markdown, csv or json.")]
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
    if any(row["status"] == "failed" for row in rows):
        raise Exit(1)
