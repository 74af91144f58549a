"""What all plots share."""

import io
from dataclasses import dataclass

from matplotlib.figure import Figure

INK = "#334155"  # The page swaps it for the reader's text colour.
GREY, WINNER = "#94a3b8", "#2563eb"
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    "font.size": 9,
    "text.parse_math": False,  # A name with two dollar signs is no formula.
    "svg.fonttype": "none",
    "svg.hashsalt": "ovbench",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    subject: str
    caption: str
    content: bytes


def saved(figure: Figure, file_format: str, *, transparent: bool) -> bytes:
    content, unwanted = io.BytesIO(), dict.fromkeys(["Date", "Creator", "Format", "Type"])
    metadata = unwanted if file_format == "svg" else None
    figure.savefig(content, format=file_format, dpi=200, transparent=transparent, metadata=metadata)
    return content.getvalue()
