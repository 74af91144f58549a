from typer import Context

from ovbench import api
from ovbench.cli.shared import Details, Format, Targets, print_measured


def command(
    flags: Context, targets: Targets, output_format: Format = "table", details: Details = False
) -> None:
    """Score variants: perplexity, agreement, lm-eval's tasks."""
    print_measured(api.evaluate, targets, flags.obj, output_format, details)
