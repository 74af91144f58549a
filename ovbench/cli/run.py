from typer import Context

from ovbench import api
from ovbench.cli.shared import Details, Format, Price, Targets, print_measured


def command(
    flags: Context,
    targets: Targets,
    price: Price = None,
    output_format: Format = "table",
    details: Details = False,
) -> None:
    """Time variants, and write a script for each case.

    Flags after `--` go to benchmark_app.
    """
    print_measured(api.run, targets, flags.obj | {"price": price}, output_format, details)
