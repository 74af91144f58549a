import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ovbench import api
from ovbench.cli.shared import Baseline
from ovbench.console import say


def command(
    paths: Annotated[
        list[Path] | None, Argument(metavar="PATH...", help="Result files or folders.  [default: results]")
    ] = None,
    baseline: Baseline = None,
    output_format: Annotated[
        str | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="table, markdown, csv or json.  [default: by --output, else table]",
        ),
    ] = None,
    output: Annotated[Path | None, Option(metavar="FILE", help="Write here instead of printing.")] = None,
) -> None:
    """Make a table from saved results."""
    from ovbench.errors import InputError
    from ovbench.files import write_atomically
    from ovbench.report.formats import SUFFIXES, renderer
    from ovbench.results.store import is_result_file

    render = renderer(output_format or SUFFIXES.get(output.suffix.lower() if output else "", "table"))
    if output and (output.is_dir() or is_result_file(output)):
        raise InputError(f"--output {output} would overwrite a folder or a result. Choose another file.")
    text = render(api.load_results(paths or ["results"], baseline=baseline))
    if output:
        write_atomically(output, text)
        say(f"Wrote {output}.")
    else:
        sys.stdout.write(text)
