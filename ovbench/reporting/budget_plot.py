"""The main plot of a decision: the objective against the quality that is lost, with the budget drawn in."""

from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from matplotlib.ticker import PercentFormatter
from matplotlib.transforms import Bbox

from ovbench.reporting.drawing import GREY, INK, STYLE, WINNER, Plot, saved
from ovbench.results.budget import checks_in
from ovbench.results.fields import Row
from ovbench.system.console import printable

_REJECTED = "#dc2626"
_MARKS = {
    "deploy": ("*", WINNER, 15),
    "ok": ("o", INK, 6),
    "unclear": ("o", GREY, 6),
    "rejected": ("X", _REJECTED, 8),
}
_CAPTION = (
    "The star is the one to deploy. The height is the perplexity or the KL divergence, whichever uses more "
    "of its limit. A candidate keeps the budget only if all of its thin line, the 95% interval, is below "
    "the dashed one."
)
_SMALLEST_LIMIT = 1e-3
_LINEAR_UP_TO = 2
_NEAR = 12  # Points. A label that is further away gets a line to its point.
_OFFSETS = [(side * 9, rise) for rise in (0, 11, -11, 22, 33, 44, 55) for side in (1, -1)]


def budget_plot(points: Sequence[tuple[Row, str, str]], key: str, title: str) -> Plot | None:
    """Each point is a row, its name and its verdict. `key` is the objective."""
    points = [point for point in points if point[0].get(key) is not None and _share_used(point[0])]
    if not points:
        return None
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        axes = (figure := Figure(figsize=(4.8, 3.3), layout="constrained")).subplots()
        places = []
        for row, _, verdict in points:
            (share, low, high), (marker, colour, size) = _share_used(row), _MARKS[verdict]
            axes.vlines(row.get(key), low, high, color=colour, linewidth=1)
            axes.plot(row.get(key), share, marker, color=colour, markersize=size, clip_on=False)
            places.append((row.get(key), share))
        top = max(1.25, 1.15 * max(share for _, share in places))
        if top > 2 * _LINEAR_UP_TO:
            axes.set_yscale("symlog", linthresh=_LINEAR_UP_TO)
            top *= 2
        axes.set(xlim=(0, 1.3 * max(x for x, _ in places) or 1), ylim=(-0.07, top), xlabel=title)
        axes.set_ylabel("quality lost, as a share of the budget")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.axhspan(1, top, color=_REJECTED, alpha=0.07, linewidth=0)
        axes.axhline(1, color=_REJECTED, linewidth=1, linestyle="--")
        axes.annotate("the quality budget", (0, 1), (4, 3), textcoords="offset points", color=_REJECTED)
        figure.draw_without_rendering()
        for (_, name, verdict), place in sorted(
            zip(points, places, strict=True), key=lambda pair: pair[0][2] != "deploy"
        ):
            _label(
                axes,
                printable(name) + ":\ndeploy" * (verdict == "deploy"),
                place,
                is_bold=verdict == "deploy",
            )
        return Plot(
            "budget",
            "What each candidate gains and loses",
            "",
            _CAPTION,
            saved(figure, "svg", transparent=True),
        )


def _share_used(row: Row) -> tuple[float, ...]:
    """With its interval. It is empty without a score."""
    checks = (
        check for check in checks_in(row) if check.measure in ("perplexity", "kl") and check.value is not None
    )
    shares = [
        tuple(
            max(0.0, check.value or 0 if end is None else end) / max(_SMALLEST_LIMIT, check.limit or 0)
            for end in (check.value, check.low, check.high)
        )
        for check in checks
    ]
    return tuple(map(max, zip(*shares, strict=True)))


def _label(axes: Axes, text: str, place: tuple[float, float], *, is_bold: bool) -> None:
    """As near to its point as it can be without covering another label or point, or leaving the plot."""
    taken = [other.get_window_extent() for other in axes.texts]
    taken += [line.get_window_extent() for line in axes.lines if line.get_linestyle() == "None"]
    intervals = [
        Bbox(axes.transData.transform(segment)).padded(1)
        for lines in axes.collections
        if isinstance(lines, LineCollection)
        for segment in lines.get_segments()
    ]
    frame, weight = axes.get_window_extent(), "bold" if is_bold else "normal"

    def placed(offset: tuple[int, int], **style: Any) -> Annotation:
        style |= {"ha": "left" if offset[0] > 0 else "right", "va": "center", "weight": weight}
        return axes.annotate(text, place, offset, textcoords="offset points", in_layout=False, **style)

    def badness(offset: tuple[int, int]) -> tuple[int, int]:
        box = (label := placed(offset)).get_window_extent()
        label.remove()
        is_outside = box.x0 < frame.x0 or box.x1 > frame.x1 + 8
        return box.count_overlaps(taken) + is_outside, abs(offset[1]) + _NEAR * box.count_overlaps(intervals)

    best = min(_OFFSETS, key=badness)
    placed(best, arrowprops={"arrowstyle": "-", "color": GREY, "linewidth": 0.5} if best[1] > _NEAR else None)
