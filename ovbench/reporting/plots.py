"""The report's figures. Each shows like rows only, and a kind that has no such rows is left out."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from ovbench.reporting.columns import label
from ovbench.reporting.drawing import GREY, INK, STYLE, WINNER, Plot, saved
from ovbench.reporting.selection import comparable_loss, frontier
from ovbench.results.baselines import CACHE_BITS
from ovbench.results.fields import Row, known
from ovbench.results.slo import Slo
from ovbench.system.console import counted, number, printable

_COLOURS = (
    "#3b82f6", "#ea7317", "#10b981", "#a855f7", "#ef4444", "#0e9bb5", "#ca9a04", "#ec4899", "#65a30d",
    "#6366f1", "#a16207", "#64748b",
)  # fmt: skip
_CAPTIONS = {
    **dict.fromkeys(("tpot", "ttft"), "Lower is better. 99% of the requests were at least so fast."),
    "throughput": "All users' tokens together. Higher is better.",
    "speedup": "A longer bar is faster than the baseline. The thin line is its 95% interval.",
    "frontier": "Lower and further right is better. The grey line joins those that no other beats in both.",
    "context": "How the time of this phase grows with the prompt.",
    "bandwidth": "Near 100%, only smaller weights or faster memory can speed decoding up.",
    "gpu": "The last bar is the GPU on the same work.",
    "speed": "A longer bar is faster. These rows have no baseline.",
}
_MOST_OF_A_KIND = 3
_MOST_ROWS = 14
_SHAPE = (
    "model",
    "machine",
    "gpu",
    "engine",
    "phase",
    "batch",
    "context",
    "new_tokens",
    "threads",
    "kv_dtype",
    "prompts",
    "users",
    "rate",
)
_TELLING = ("new_tokens", "threads", "kv_dtype", "machine", "slo", "think_time")
_CURVES = ("context", "tpot", "ttft", "throughput")  # These take any number of rows.


@dataclass(kw_only=True)
class _Drawn(Row):
    colour: str
    is_winner: bool = False


def draw_plots(
    rows: Sequence[Row], file_format: str, *, transparent: bool = False, chosen: Sequence[Row] | None = None
) -> tuple[list[Plot], list[str]]:
    """With sentences on those that are left out. In a decision, only the `chosen` has a colour."""
    colours = dict(zip(dict.fromkeys(map(label, rows)), itertools.cycle(_COLOURS)))
    winners = set(map(label, chosen or ()))
    if chosen is not None:
        colours |= dict.fromkeys(winners, WINNER) | {
            name: GREY for name in colours if name not in winners and not any(row.users for row in rows)
        }
    timed = sorted(
        (
            _Drawn(**row.flat(), colour=colours[label(row)], is_winner=label(row) in winners)
            for row in rows
            if row.latency_ms or row.tokens_per_s
        ),
        key=lambda row: row.phase != "decode",
    )
    decoding = [row for row in timed if row.phase == "decode"]
    over_context = _alike(
        (row for row in timed if row.context and row.latency_ms and row.phase != "serve"),
        [key for key in _SHAPE if key != "context"],
    )
    loads = [
        group
        for key in ("users", "rate")
        for group in _alike(
            (row for row in timed if row.phase == "serve" and _load_key(row) == key and row.get(key)),
            (*_SHAPE[:-2], "slo", "think_time"),
        )
    ]
    kinds: dict[str, tuple[str, Iterable[list[_Drawn]], Callable[[Axes, list[_Drawn]], None]]] = {
        **{
            name: (
                f"{what} against the load",
                [group for group in loads if any(row.get(key) for row in group)],
                functools.partial(_serving, key),
            )
            for name, what, key in (
                ("ttft", "The time to the first token", "ttft_p99_ms"),
                ("tpot", "The time for each later token", "tpot_p99_ms"),
                ("throughput", "Throughput", "tokens_per_s"),
            )
        },
        "speedup": (
            "Speed-up",
            _several(row for row in timed if row.speedup),
            _speedups,
        ),
        "frontier": (
            "Speed against quality",
            _several(row for row in decoding if row.perplexity and chosen is None),
            _frontier,
        ),
        "context": (
            "Latency against context",
            (line for line in over_context if len({row.context for row in line}) > 1),
            _context,
        ),
        "bandwidth": (
            "Share of the bandwidth limit",
            _alike(row for row in decoding if row.bandwidth_share),
            _bandwidth,
        ),
        "gpu": ("CPU against GPU", _alike(row for row in timed if row.gpu_ratio), _gpu),
        "speed": (
            "Tokens a second",
            _several(row for row in timed if row.tokens_per_s and not row.speedup and row.phase != "serve"),
            _speeds,
        ),
    }
    plots, left_out = [], []
    differing = [key for key in _TELLING if len({row.get(key) for row in timed if row.get(key)}) > 1]
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        for name, (title, groups, draw) in kinds.items():
            if (more := len(groups := list(groups)) - _MOST_OF_A_KIND) > 0:
                left_out.append(f'Left out: {counted(more, "more plot")} of "{title}". --filter picks them.')
            for index, group in enumerate(groups[:_MOST_OF_A_KIND], start=1):
                group = _told_apart(group)
                shown = group if name in _CURVES else group[:_MOST_ROWS]
                subject = _subject(
                    group, with_context=name != "context", with_load=name not in _CURVES, also=differing
                ) + f"; {len(shown)} of {len(group)} rows" * (shown != group)
                is_hatched = name in ("speedup", "speed") and any(row.degraded for row in shown)
                caption = _CAPTIONS[name] + " Hatched bars are degraded in quality." * is_hatched
                figure = Figure(
                    figsize=(4.8, 3 if name in ("frontier", *_CURVES) else 1 + 0.34 * len(shown)),
                    layout="constrained",
                )
                draw(figure.subplots(), shown)
                if not transparent:
                    figure.suptitle(f"{_title(name, title, group[0])}\n{subject}", fontsize=8)
                content = saved(figure, file_format, transparent=transparent)
                plots.append(
                    Plot(f"{name}-{index}", _title(name, title, group[0]), subject, caption, content)
                )
    return plots, left_out


def _told_apart(rows: list[_Drawn]) -> list[_Drawn]:
    """The same case from several runs gets each run's name."""
    cases = {(label(row), row.context, row.users, row.rate) for row in rows}
    if len(cases) == len(rows) or len({row.run for row in rows}) == 1:
        return rows
    return [replace(row, variant=f"{row.variant} (run {row.run})") for row in rows]


def _load_key(row: Row) -> str:
    return "rate" if row.rate else "users"


def _title(kind: str, title: str, row: _Drawn) -> str:
    phase = {"decode": "decoding", "prefill": "the prompt", "step": "one step", "serve": "serving"}.get(
        row.phase or ""
    )
    return f"{title}: {phase}" if phase and kind in ("speedup", "context", "gpu", "speed") else title


def _alike(rows: Iterable[_Drawn], keys: Sequence[str] = _SHAPE) -> list[list[_Drawn]]:
    groups: dict[object, list[_Drawn]] = {}
    for row in rows:
        # A row stands with its baseline, also when another engine ran that.
        shared = {
            "engine": row.baseline_engine or row.engine,
            "kv_dtype": CACHE_BITS.get(str(row.kv_dtype), row.kv_dtype),
        }
        groups.setdefault(tuple(shared.get(key, row.get(key)) for key in keys), []).append(row)
    return list(groups.values())


def _several(rows: Iterable[_Drawn]) -> Iterator[list[_Drawn]]:
    return (group for group in _alike(rows) if len(group) > 1)


def _subject(rows: list[_Drawn], *, with_context: bool, with_load: bool, also: Sequence[str]) -> str:
    first = rows[0]
    words = [first.model + " (synthetic weights)" * bool(first.synthetic), first.phase]
    words += [f"{key} {first.get(key)}" for key in ("context", "batch")[not with_context :] if first.get(key)]
    words += [
        f"{key} {first.get(key)}"
        for key in ("prompts", "users", "rate")[: 3 if with_load else 1]
        if first.get(key)
    ]
    words += [f"{key.replace('_', ' ')} {first.get(key)}" for key in also if first.get(key)]
    return printable(", ".join(filter(None, [*words, *dict.fromkeys(row.engine for row in rows), first.gpu])))


def _name(row: _Drawn) -> str:
    name = printable(label(row)).replace(" (", "\n(")
    return "\u2605 " * row.is_winner + (name if len(name) <= 56 else f"{name[:55]}\u2026")


def _bars(
    axes: Axes,
    rows: Sequence[_Drawn],
    values: Sequence[float],
    texts: Sequence[str],
    ends: Sequence[float] = (),
) -> None:
    for position, (row, value) in enumerate(zip(rows, values, strict=True)):
        axes.barh(
            position,
            value,
            0.62,
            color=row.colour,
            hatch="///" * bool(row.degraded),
            edgecolor="white",
            linewidth=0,
        )
    axes.set_yticks(range(len(rows)), list(map(_name, rows)))
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    for position, (end, text) in enumerate(zip(ends or values, texts, strict=True)):
        axes.annotate(text, (end, position), xytext=(4, 0), textcoords="offset points", va="center")
    axes.set_xlim(0, 1.2 * max(ends or values))


def _speedups(axes: Axes, rows: list[_Drawn]) -> None:
    values = [known(row.speedup) for row in rows]
    lows, highs = (
        [row.get(f"speedup_{end}") or known(row.speedup) for row in rows] for end in ("low", "high")
    )
    edge = 3 * max(values)
    ends = [min(high, edge) for high in highs]
    texts = [
        "unclear" if low < 1 < high else f"{value:.2f}x"
        for value, low, high in zip(values, lows, highs, strict=True)
    ]
    _bars(axes, rows, values, texts, ends)
    axes.hlines(range(len(rows)), lows, ends, color=INK, linewidth=1.2)
    cut = [position for position, high in enumerate(highs) if high > edge]
    axes.plot([edge] * len(cut), cut, ">", color=INK, markersize=4)
    axes.axvline(1, color=INK, linewidth=0.6, linestyle=":")
    axes.set_xlabel(f"times {printable(known(rows[0].baseline))}")


def _speeds(axes: Axes, rows: list[_Drawn]) -> None:
    values = [known(row.tokens_per_s) for row in rows]
    _bars(axes, rows, values, list(map(number, values)))
    axes.set_xlabel("tokens/s")


def _bandwidth(axes: Axes, rows: list[_Drawn]) -> None:
    shares = [known(row.bandwidth_share) for row in rows]
    _bars(axes, rows, shares, [f"{share:.0%}" for share in shares])
    axes.set_xlim(0, 1.15 * max(1, *shares))
    axes.axvline(1, color=INK, linewidth=0.6, linestyle=":")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel(f"of {rows[0].bandwidth_gb_s:.0f} GB/s")


def _gpu(axes: Axes, rows: list[_Drawn]) -> None:
    values = [
        *(known(row.tokens_per_s) for row in rows),
        known(rows[0].tokens_per_s) * known(rows[0].gpu_ratio),
    ]
    name = known(rows[0].gpu_reference).rpartition(" (")[0].replace(" on ", " (") + ")"
    gpu = _Drawn(variant=name, colour=GREY)
    _bars(axes, [*rows, gpu], values, list(map(number, values)))
    axes.set_xlabel("tokens/s")


def _frontier(axes: Axes, rows: list[_Drawn]) -> None:
    rows = [row for row in rows if row.text_sha256 == rows[0].text_sha256]
    best, loss = frontier(rows), comparable_loss(rows)
    axes.plot(
        [known(row.tokens_per_s) for row in best],
        list(map(loss, best)),
        color=GREY,
        zorder=1,
        label="frontier",
    )
    for row in rows:
        axes.scatter(
            known(row.tokens_per_s),
            loss(row),
            color=row.colour,
            zorder=2,
            label=" " + _name(row).replace("\n", " "),
        )
    _logarithmic(axes, "y", list(map(loss, rows)))
    is_relative = loss(rows[0]) != rows[0].perplexity
    axes.set(xlabel="decoded tokens/s", ylabel="perplexity" + " over the source's" * is_relative)
    _legend(axes)


def _context(axes: Axes, rows: list[_Drawn]) -> None:
    for series in _alike(sorted(rows, key=lambda row: known(row.context)), ("variant", "kernel", "draft"))[
        : len(_COLOURS)
    ]:
        colour = series[0].colour
        lengths, latencies = ([row.get(key) for row in series] for key in ("context", "latency_ms"))
        axes.plot(lengths, latencies, "o-", color=colour, label=" " + _name(series[0]).replace("\n", " "))
    _logarithmic(axes, "x", [known(row.context) for row in rows])
    axes.set(xlabel="context, tokens", ylabel="latency, ms", ylim=(0, None))
    _legend(axes)


def _serving(key: str, axes: Axes, rows: list[_Drawn]) -> None:
    load = _load_key(rows[0])
    rows = sorted((row for row in rows if row.get(key)), key=lambda row: row.get(load))
    for series in _alike(rows, ("variant", "kernel", "draft", "run")):
        name = " " + _name(series[0]).replace("\n", " ")
        points = ([row.get(axis) for row in series] for axis in (load, key))
        axes.plot(*points, "o-", color=series[0].colour, markersize=4, label=name)
    if rows[0].slo and (limit := getattr(Slo.parse(rows[0].slo), key.replace("_p99", ""), None)):
        axes.axhline(limit, color=INK, linewidth=0.8, linestyle="--", label="the latency objective (SLO)")
    axes.set(
        xlabel="users" if load == "users" else "requests a second",
        ylabel="ms" if "p99" in key else "tokens/s",
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=load == "users", min_n_ticks=1))
    axes.set(xlim=(0, None), ylim=(0, None))
    _legend(axes)


def _legend(axes: Axes) -> None:
    """Below the plot, where it covers no point."""
    axes.figure.legend(fontsize=8.5, loc="outside lower center", ncols=2)


def _logarithmic(axes: Axes, axis: str, values: Sequence[float]) -> None:
    if max(values) > 8 * min(values):
        getattr(axes, f"set_{axis}scale")("log", base=2)
        getattr(axes, f"{axis}axis").set(
            major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter()
        )
