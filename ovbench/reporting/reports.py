"""The work of `report`: saved rows to text, a file, and plots."""

from collections.abc import Sequence
from pathlib import Path

from ovbench.errors import InputError
from ovbench.results.fields import Row
from ovbench.results.store import is_result_file
from ovbench.system.console import counted, say, warn
from ovbench.system.files import write_atomically


def require_no_result(output: Path, rows: Sequence[Row] = ()) -> None:
    inputs = {row["result"] for row in rows}
    if output.is_dir() or (output.exists() and (is_result_file(output) or any(map(output.samefile, inputs)))):
        raise InputError(f"--output {output} would overwrite a folder or a result. Choose another file.")


def write_text(output: Path, text: str) -> None:
    write_atomically(output, text)
    say(f"Wrote {output}.")


def write_plots(rows: Sequence[Row], folder: Path, file_format: str) -> None:
    from ovbench.reporting.plots import draw_plots

    drawn = draw_plots(rows, file_format)
    for plot in drawn:
        write_atomically(folder / f"{plot.name}.{file_format}", plot.content)
    say(f"Wrote {counted(len(drawn), 'plot')} in {folder}.") if drawn else warn(
        "These rows have nothing to plot."
    )
