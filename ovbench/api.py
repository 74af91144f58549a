"""The Python API. Keyword arguments are the command line's flags, with underscores.

Bad input raises `InputError`; a case that fails is a row with its reason.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovbench.system.scratch import remove_dead_scratch
from ovbench.system.support import require_supported_system

if TYPE_CHECKING:
    from ovbench.decision.decision import Decision
    from ovbench.decision.preview import Preview
    from ovbench.results.fields import Row
    from ovbench.results.store import Record

PathName = str | os.PathLike[str]
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def compress(
    source: str | os.PathLike[str] | None = None,
    recipe: Paths = (),
    *,
    out: str | os.PathLike[str] = "models",
    calibration: str | os.PathLike[str] | None = None,
    set: Mapping[str, Any] | Sequence[str] = (),
    name: str | None = None,
    force: bool = False,
    synthetic: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    gguf: str | Sequence[str] = (),
    chat: str = "auto",
    imatrix: str | bool | None = None,
) -> list[Path]:
    """Build a variant for each recipe, or reuse one that matches, and return their folders.

    The files of the `gguf` types follow them.
    """
    _begin()
    from ovbench.bench.targets.orders import gguf_maker
    from ovbench.compression.settings import Building
    from ovbench.compression.variants import compress_source

    building, reference = Building.take(locals()), os.fspath(source or "")
    make_files = gguf_maker(reference, building) if building.gguf else list
    folders = (
        compress_source(reference, building, name) if building.recipe or name or not building.gguf else []
    )
    return [*folders, *make_files()]


def run(targets: Paths, **options: Any) -> list[dict[str, Any]]:
    """Time the targets, save results and scripts, and return the rows."""
    from ovbench.reporting.selection import add_costs, read_prices

    prices = read_prices(options.pop("price", None))
    add_costs(rows := _measure(targets, options, times=True), prices)
    return _flat(rows)


def evaluate(targets: Paths, **options: Any) -> list[dict[str, Any]]:
    """Score the targets, save the results, and return a `quality` row for each variant."""
    return _flat(_measure(targets, options, times=False))


def sweep(file: str | os.PathLike[str], *, dry_run: bool = False, **options: Any) -> list[dict[str, Any]]:
    """Run or resume a sweep, and return the rows of all its cases."""
    _begin()
    from ovbench.results.rows import make_rows
    from ovbench.sweeping.preview import planned_rows
    from ovbench.sweeping.running import open_sweep, run_sweep

    opened = open_sweep(file, **options)
    return _flat(planned_rows(*opened) if dry_run else make_rows(run_sweep(*opened)))


def load_results(paths: Paths = "results", *, baseline: str | None = None) -> list[dict[str, Any]]:
    """The rows of ovbench's and other tools' results: files, or folders that are searched."""
    return _flat(_load_rows(paths, baseline))


def recommend(
    target: Paths,
    *,
    dry_run: bool = False,
    objective: str | None = None,
    max_perplexity_increase: str | float = "5%",
    format: str | None = None,
    output: Paths | None = None,
    **options: Any,
) -> Decision | Preview:
    """Build, score and time the candidates, and return the decision. It takes the options of `run`.

    Of several models, the first is the reference. With `dry_run`, it only returns estimates.
    """
    _begin()
    from ovbench.decision.candidates import foresee
    from ovbench.decision.decision import FORMATS, decide
    from ovbench.decision.objectives import OBJECTIVES
    from ovbench.decision.preview import preview
    from ovbench.decision.question import ask
    from ovbench.decision.search import search_candidates
    from ovbench.reporting import formats, reports, selection
    from ovbench.system.errors import require_choice
    from ovbench.system.plan_display import displayed_plan
    from ovbench.system.settings import as_list

    outputs = {
        path: require_choice("format", formats.chosen_format(format, path), FORMATS)
        for path in reports.output_paths(output)
    }
    require_choice("format", format or FORMATS[0], FORMATS)
    serves = any(options.get(key) is not None for key in ("slo", "think_time", "target_users"))
    usual = "capacity" if serves or as_list(options.get("workload")) == ["serve"] else "decode"
    goal, references = require_choice("objective", objective or usual, OBJECTIVES), _paths(target)
    keywords = {"max_perplexity_increase": max_perplexity_increase} | {
        key: value for key, value in options.items() if value is not None
    }
    prices = selection.read_prices(keywords.get("price"))
    settings = {key: value for key, value in keywords.items() if key != "price"}
    write_answers = _answers_writer(keywords, list(outputs))
    decision: Decision | Preview
    with displayed_plan() as display:
        question = ask(references, goal, settings, dry_run=dry_run)
        if dry_run:
            decision = preview(foresee(question, display), question)
        else:
            write_answers((trials := search_candidates(question, display)).records)
            decision = decide(trials, question, references, keywords, prices)
    for path, name in outputs.items():
        reports.write_text(path, decision.render(name))
    return decision


def export(
    variant: PathName,
    *,
    kernel: str = "stock",
    out: PathName | None = None,
    results: PathName = "results",
    int8_form: str | None = None,
    kv_dtype: str | None = None,
    inference_precision: str | None = None,
    load_config: PathName | None = None,
    draft: PathName | None = None,
    draft_tokens: int | None = None,
    last_logits: bool = False,
    force: bool = False,
    trust_remote_code: bool = False,
) -> Path:
    """Write a variant for deployment, with a README of what `results` knows of it. Returns its folder."""
    _begin()
    from ovbench.artifacts.export import ExportOptions
    from ovbench.artifacts.export_folder import usual_export_folder
    from ovbench.artifacts.graph_set import KERNELS
    from ovbench.artifacts.locks import held
    from ovbench.decision.deploying import export_described
    from ovbench.engines.genai.engine import GenAiSettings
    from ovbench.system.errors import require_choice

    kernel, named = require_choice("kernel", kernel, KERNELS), GenAiSettings.take(locals())
    options = ExportOptions(kernel, named.int8_form, last_logits, force, trust_remote_code)
    with held(Path(variant)) as opened:
        folder = Path(out or usual_export_folder(opened.model, opened.name, kernel))
        export_described(opened, folder, options, named, Path(results))
    return folder


def compare(
    old: PathName,
    new: PathName,
    *,
    interleave: bool = False,
    fail_slower: str | float | None = None,
    fail_perplexity: str | float | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Hold new results against old ones, or with `interleave` two variants. See each change's `fails`."""
    import dataclasses

    from ovbench.decision import comparison, interleaving
    from ovbench.results.store import load_records
    from ovbench.system.errors import InputError
    from ovbench.system.settings import flag_name, percent_flag

    given = {"--fail-slower": fail_slower, "--fail-perplexity": fail_perplexity}
    limits = [None if value is None else percent_flag(flag, value) for flag, value in given.items()]
    timing = {name: value for name, value in options.items() if value not in (None, [], ())}
    if interleave:
        _begin()
        changes = interleaving.interleave(Path(old), Path(new), timing, *limits)
    elif timing:
        raise InputError(f"{flag_name(next(iter(timing)))} is for timing. Add --interleave, or leave it out.")
    else:
        before, after = ([record.result for record in load_records([Path(path)])] for path in (old, new))
        changes = comparison.compare(before, after, *limits)
    return [dataclasses.asdict(change) for change in changes]


def report(
    paths: Paths = "results",
    *,
    format: str | None = None,
    output: Paths | None = None,
    details: bool = False,
    baseline: str | None = None,
    filter: str | Sequence[str] | None = None,
    sort: str | Sequence[str] | None = None,
    group_by: str | Sequence[str] | None = None,
    pivot: str | None = None,
    value: str = "tokens_per_s",
    price: str | float | Sequence[str] | None = None,
    plots: PathName | None = None,
    plot_format: str = "png",
) -> str:
    """Saved results as a table, a page, CSV or JSON. Each `output` gets them in its own format."""
    from ovbench.reporting import formats, reports, selection
    from ovbench.system.errors import require_choice
    from ovbench.system.settings import as_list, command_line

    plot_format, shape = (
        require_choice("plot format", plot_format, ("png", "svg")),
        (pivot, value) if pivot else None,
    )
    outputs: Sequence[Path | None] = reports.output_paths(output) or [None]
    given: dict[str, Any] = {
        "baseline": baseline,
        "filter": filter,
        "sort": sort,
        "group_by": group_by,
        "pivot": pivot,
    }
    given |= {"value": pivot and value, "price": price, "format": "html"}
    command = command_line("report", _paths(paths), given)
    renderers = [
        formats.renderer(
            formats.chosen_format(format, path), as_list(group_by), shape, details=details, command=command
        )
        for path in outputs
    ]
    rows = _load_rows(paths, baseline)
    selection.add_costs(rows, selection.read_prices(price))
    rows = selection.filtered(rows, [filter] if isinstance(filter, str) else filter or ())
    rows = selection.ordered(rows, as_list(sort))
    texts = [render(rows) for render in renderers]
    for path, text in zip(outputs, texts, strict=True):
        if path:
            reports.write_text(path, text)
    if plots:
        reports.write_plots(rows, Path(plots), plot_format)
    return texts[0]


def _begin() -> None:
    """Before the imports, as some of them fail on other systems."""
    require_supported_system()
    remove_dead_scratch()


def _measure(targets: Paths, keywords: dict[str, Any], *, times: bool) -> list[Row]:
    _begin()
    from ovbench.bench.running import measure
    from ovbench.results.rows import make_rows

    write_answers = _answers_writer(keywords)
    write_answers(records := measure(_paths(targets), keywords, times=times))
    return make_rows(records)


def _answers_writer(
    keywords: Mapping[str, Any], others: Sequence[Path] = ()
) -> Callable[[Sequence[Record]], None]:
    """It refuses a file that cannot be written, before the work."""
    if not keywords.get("answers"):
        return lambda _: None
    from ovbench.reporting.answers import require_answers_file, write_answers
    from ovbench.system.errors import InputError

    require_answers_file(path := Path(keywords["answers"]))
    if path.resolve() in map(Path.resolve, others):
        raise InputError(f"--answers and --output both name {path}. Give each a file of its own.")
    return lambda records: write_answers(path, records)


def _load_rows(paths: Paths, baseline: str | None) -> list[Row]:
    from ovbench.results.readers.files import load_rows

    return load_rows(map(Path, _paths(paths)), baseline)


def _flat(rows: Sequence[Row]) -> list[dict[str, Any]]:
    return [row.flat() for row in rows]


def _paths(given: Paths) -> list[str]:
    return [os.fspath(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]
