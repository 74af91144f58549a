"""What `recommend` returns: the choice with all that a colleague needs, as text, Markdown, HTML or JSON."""

import contextlib
import itertools
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ovbench.artifacts.export_folder import require_export_place, usual_export_folder
from ovbench.bench.request import all_settings
from ovbench.decision import across, drafting
from ovbench.decision.objectives import OBJECTIVES
from ovbench.decision.question import Question
from ovbench.decision.recommendation import Recommendation, at_baselines_pace, recommend
from ovbench.decision.search import Trials
from ovbench.reporting import columns, markdown, side_by_side
from ovbench.reporting.columns import Cell, Section, tabulate
from ovbench.reporting.footnotes import circumstances, footnotes, pressing_notes
from ovbench.reporting.layout import describe, quality_details, sections
from ovbench.reporting.selection import add_costs
from ovbench.reporting.serving import FLEET, SERVING, capacity_range, is_at_capacity
from ovbench.results.fields import Keys, Row
from ovbench.results.rows import make_rows
from ovbench.results.schema import LLAMA_CPP, quantized
from ovbench.system.console import format_time, printable
from ovbench.system.errors import InputError
from ovbench.system.files import shown_path
from ovbench.system.settings import as_list, flag_name
from ovbench.system.terminal import terminal_table, wrap

FORMATS = ("table", "markdown", "html", "json")
_MOST_LINES = 12  # Of the table in Markdown, which must fit a ticket.
_SHARED_WITH_EXPORT = (
    "results",
    "int8_form",
    "kv_dtype",
    "inference_precision",
    "load_config",
    "trust_remote_code",
)
_VERSIONS = ("ovbench", "openvino", "nncf", "transformers")


@dataclass(frozen=True)
class Decision(Recommendation):
    measured: list[Row]  # Every row of the run.
    folder: Path | None  # Of the chosen variant, or its GGUF file.
    export_command: str | None
    command: str  # That repeats the decision.
    provenance: str
    drafted: Row | None  # The winner on real prompts, with the best draft.

    @property
    def rows(self) -> list[Keys]:
        return [row | drafting.gain_keys(self.drafted) if row["recommended"] else row for row in super().rows]

    def render(self, name: str = "table") -> str:
        if name == "json":
            return json.dumps(self.rows, indent=1) + "\n"
        notes = pressing_notes(self._noted, "`ovbench report --details` shows")
        table, facts = self._table(), [self.provenance, *circumstances(self.measured)]
        commands = {"To export it:": self.export_command, "To repeat this:": self.command}
        if name == "html":
            from ovbench.reporting.page import render_page

            rows = _as_one_model(self.measured)
            details = [section for section in sections(rows, details=True) if section.is_detail]
            return render_page(
                rows,
                self.sentences,
                [table, *quality_details(self.ranked), *details],
                footnotes(rows),
                facts,
                commands,
            )
        if name == "markdown":
            shown = Section("", [column.first(_MOST_LINES) for column in table.columns])
            return markdown.document(
                f"## {markdown.escaped(table.heading.partition(':')[0])}: what to deploy",
                markdown.bullets(self.sentences),
                *([f"To export it:\n\n{markdown.code(self.export_command)}"] if self.export_command else []),
                markdown.table(shown),
                markdown.bullets(notes),
                markdown.prose(" ".join([f"{table.heading}.", *facts, "To repeat this:"])),
                markdown.code(self.command),
            )
        exporting = [f"To export it:\n  {self.export_command}"] if self.export_command else []
        parts = [self.sentences, [table.heading], [*notes, *facts]]
        said, heading, noted = ("\n".join(map(wrap, part)) for part in parts)
        return markdown.document(said, *exporting, f"{heading}\n{terminal_table(table.columns)}", noted)

    @property
    def _noted(self) -> list[Row]:
        """The table and the sentences say which are out."""
        return [
            replace(row, degraded=None)
            for row in _as_one_model(self.measured)
            if row.capacity is None or is_at_capacity(row)
        ]

    def _table(self) -> Section:
        timed = [
            row for row in self.measured if row.workload and (row.capacity is None or is_at_capacity(row))
        ]
        lines = {line.result: line for line in side_by_side.lines_of(at_baselines_pace(timed))}
        ranked = [*(lines.pop(row.result, row) for row in self.ranked), *lines.values()]
        heading, _ = describe(_as_one_model(timed or self.measured), machines_differ=False)
        speed = side_by_side.SPEED
        if any(row.capacity is not None for row in ranked):
            speed = (
                {"capacity": _unless_untimed(capacity_range)}
                | {
                    title: _unless_untimed(SERVING[title])
                    for title in ("tokens/s", "TTFT ms", "TPOT ms", "cost of 1M")
                }
                | FLEET
            )
        names = {
            "variant": _name
            if len({row.kv_dtype for row in timed if row.engine != LLAMA_CPP}) > 1
            else columns.short_label
        }
        texts = columns.distinct(columns.protocol(row) for row in self.measured if row.text)
        figures = speed | side_by_side.SIZE | side_by_side.quality(ranked, texts)
        return (
            tabulate(heading, ranked, names | side_by_side.STATUS, figures)
            if ranked
            else Section(heading, [])
        )


def _as_one_model(rows: Sequence[Row]) -> list[Row]:
    """So that they share their tables and plots. Each variant's name has its model then."""
    models = ", ".join(columns.distinct(row.model for row in rows))
    return [replace(row, model=models) for row in rows]


def _name(row: Row) -> str:
    return columns.short_label(row) + f", KV {row.kv_dtype}" * bool(quantized(row.kv_dtype))


def _unless_untimed(cell: Cell) -> Cell:
    return lambda row: cell(row) if row.phase == "serve" else None


def decide(
    trials: Trials,
    question: Question,
    targets: Sequence[str],
    keywords: Mapping[str, Any],
    prices: dict[str, float],
) -> Decision:
    """`keywords` are as the user gave them."""
    models, objective = [model.order.target.model for model in trials.models], question.objective
    add_costs(rows := across.joined(trials.records, models), prices)
    found = recommend(
        rows, question.budget, objective, trials.records, models[0] if models[1:] else "the source"
    )
    drafted = next((row for row in make_rows(trials.drafted) if row.draft and row.phase != "prefill"), None)
    sentences = [
        *found.sentences,
        *([drafting.draft_sentence(drafted, question)] if drafted else []),
        *_of_chats(question, trials),
        *across.tokenizer_sentences(rows, models[0]),
        *_left_out(rows, trials, question),
    ]
    folder, exporting = None, None
    if best := found.winner:
        (result,) = (record.result for record in trials.records if record.shown_path == best.result)
        folder = Path(shown_path(Path(result.subject.path)))
        if best.engine == LLAMA_CPP:
            sentences.insert(1, f"It needs no export: its file is {folder}.")
        else:
            out = _free_place(usual_export_folder(best.model, across.own_name(best), best.kernel))
            shared = {name: keywords.get(name) for name in _SHARED_WITH_EXPORT}
            shared["kv_dtype"] = best.kv_dtype if shared["kv_dtype"] else quantized(best.kv_dtype)
            of_export = {
                "kernel": None if best.kernel == "stock" else best.kernel,
                "out": out,
                "force": out.exists(),
            }
            shared |= (
                drafting.export_flags(drafted, trials.drafted) if drafted and drafting.pays(drafted) else {}
            )
            exporting = _command("export", [str(folder)], of_export | shared)
    first = next((record for record in trials.records if record.result.rounds), trials.records[0]).result
    versions = ", ".join(
        f"{name} {first.machine.versions[name]}" for name in _VERSIONS if name in first.machine.versions
    )
    repeating = _command(
        "recommend", targets, {**keywords, "objective": None if objective == "decode" else objective}
    )
    stored = " These are the stored results, and `--force` measures again." * trials.were_stored
    provenance = f"Measured on {format_time(first.created)} with {versions}.{stored}"
    return Decision(
        found.ranked,
        found.winner,
        found.on_frontier,
        sentences,
        rows,
        folder,
        exporting,
        repeating,
        provenance,
        drafted,
    )


def _free_place(usual: Path) -> Path:
    """Where an export replaces nothing but an earlier one as it was written."""
    for out in itertools.chain(
        [usual], (usual.with_name(f"{usual.name}-{count}") for count in itertools.count(2))
    ):
        with contextlib.suppress(InputError):
            require_export_place(out, force=True)
            break
    return out


def _of_chats(question: Question, trials: Trials) -> Iterator[str]:
    if not (traffic := question.traffic):
        return
    said = (
        f"In your chats, the median prompt has {traffic.prompt:,} tokens and the answer {traffic.answer:,}."
    )
    if traffic.shared and OBJECTIVES[question.objective].workload == "generate":
        said += f" A prefix cache would take the {traffic.shared:,} that they share off the timed prefill."
    yield said
    for text in dict.fromkeys(trials.other_calibrations.values()):
        names = ", ".join(name for name, other in trials.other_calibrations.items() if other == text)
        yield f"The stored {names} came from a calibration on {text}. With --force, your chats calibrate."


def _left_out(rows: Sequence[Row], trials: Trials, question: Question) -> Iterator[str]:
    missed, sentences = {columns.label(row): row for row in rows if row.status != "ok"}, []
    for name, row in missed.items():
        work = "timing" if row.workload else "scoring"
        outcome = "was skipped" if row.status == "skipped" else "failed"
        sentences.append(f"The {work} of {name} {outcome}: {row.reason}")
    prefixes = across.prefixes_of([model.order.target.model for model in trials.models])
    for model in trials.models:
        of_model = prefixes[model.order.target.model]
        for (name, kernel), reason in model.left_out.items():
            has_other = kernel == "stock" and any(
                row.variant == name for row in model.staying if row.kernel != kernel
            )
            named = (
                columns.label(Row(variant=of_model + name, kernel=kernel))
                + " on OpenVINO's kernel" * has_other
            )
            sentences.append(f"{named} was not tried, as {reason}.")
    if question.lacks_text_for_u8:
        sentences.append(
            "A u8 cache was not tried, as the scored text is shorter than the prompt. Raise --window."
        )
    yield from [" ".join(sentences)] * bool(sentences)


def _command(name: str, arguments: Sequence[str], keywords: Mapping[str, Any]) -> str:
    words, settings, passed = (
        ["ovbench", name, *arguments],
        all_settings(),
        keywords.get("benchmark_app_args"),
    )
    for key, value in keywords.items():
        flag, default = flag_name(key), settings[key].field.default if key in settings else False
        if isinstance(value, bool):
            words += [] if value == default else [flag if value else f"--no-{flag[2:]}"]
        elif isinstance(value, Mapping):
            words += [word for pair in value.items() for word in (flag, "{}={}".format(*pair))]
        elif value not in (None, [], ()) and key != "benchmark_app_args":
            items = list(map(str, value if isinstance(value, list | tuple) else [value]))
            words += [
                word
                for item in (items if key in ("set", "price") else [",".join(items)])
                for word in (flag, item)
            ]
    return printable(shlex.join([*words, *(["--", *as_list(passed)] if passed else [])]))
