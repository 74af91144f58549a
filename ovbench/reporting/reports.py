"""The work of `report`: saved rows to text, a file, and plots."""

import os
from collections.abc import Sequence
from pathlib import Path

from ovbench.results.fields import Row
from ovbench.system.console import counted, say, warn
from ovbench.system.ownership import require_output, write_output

Outputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


def output_paths(given: Outputs) -> list[Path]:
    """Each is checked, so that no work is done for a file that cannot be written."""
    paths = list(map(Path, [given] if isinstance(given, str | os.PathLike) else given or ()))
    for path in paths:
        require_output(path)
    return paths


def write_text(output: Path, text: str) -> None:
    write_output(output, text)
    say(f"Wrote {output}.")


def write_plots(rows: Sequence[Row], folder: Path, file_format: str) -> None:
    from ovbench.reporting.plots import draw_plots

    drawn, left_out = draw_plots(rows, file_format)
    for sentence in left_out:
        say(sentence)
    paths = output_paths([folder / f"{plot.name}.{file_format}" for plot in drawn])
    for path, plot in zip(paths, drawn, strict=True):
        write_output(path, plot.content)
    say(f"Wrote {counted(len(drawn), 'plot')} in {folder}.") if drawn else warn(
        "These rows have nothing to plot."
    )
