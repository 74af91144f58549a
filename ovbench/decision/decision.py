"""What `recommend` returns: the choice with all that a colleague needs, as text, Markdown, HTML or JSON."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.artifacts.export_folder import require_export_place, usual_export_folder
from ovbench.bench.request import all_settings
from ovbench.decision import across, drafting
from ovbench.decision.objectives import OBJECTIVES
from ovbench.decision.presentation import Facts, Presentation
from ovbench.decision.question import Question
from ovbench.decision.recommendation import Recommendation, recommend
from ovbench.decision.search import Trials
from ovbench.decision.wording import Topic
from ovbench.reporting import columns
from ovbench.reporting.footnotes import doubts_about, provenance_of
from ovbench.reporting.selection import add_costs
from ovbench.results.fields import Keys, Row
from ovbench.results.rows import make_rows
from ovbench.results.schema import LLAMA_CPP, quantized
from ovbench.system.errors import InputError
from ovbench.system.files import shown_path
from ovbench.system.settings import command_line

FORMATS = ("table", "markdown", "html", "json")
_SHARED_WITH_EXPORT = (
    "results",
    "int8_form",
    "kv_dtype",
    "inference_precision",
    "load_config",
    "trust_remote_code",
)


@dataclass(frozen=True)
class Decision(Recommendation):
    measured: list[Row]  # Every row of the run.
    folder: Path | None  # Of the chosen variant, or its GGUF file.
    export_command: str | None
    command: str  # That repeats the decision.
    provenance: str
    drafted: Row | None  # The winner on real prompts, with the best draft.
    objective: str

    @property
    def rows(self) -> list[Keys]:
        return [row | drafting.gain_keys(self.drafted) if row["recommended"] else row for row in super().rows]

    def render(self, name: str = "table") -> str:
        if name == "json":
            return json.dumps(self.rows, indent=1) + "\n"
        facts = Facts(self.export_command, self.command, self.provenance)
        return Presentation(self, self.measured, self.objective, facts).render(name)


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
        rows, question.budget, objective, trials.records, models[0] if models[1:] else "the original model"
    )
    drafted = next((row for row in make_rows(trials.drafted) if row.draft and row.phase != "prefill"), None)
    statements = list(found.statements)
    if found.winner:
        statements += [(Topic.DOUBT, doubt) for doubt in doubts_about(found.winner, rows)]
    if drafted:
        topic = Topic.GAIN if drafting.pays(drafted) else Topic.ALSO
        statements.append((topic, drafting.draft_sentence(drafted, question)))
    asides = (
        *_of_chats(question, trials),
        *across.tokenizer_sentences(rows, models[0]),
        *_left_out(rows, trials, question),
    )
    statements += [(Topic.ALSO, said) for said in asides]
    folder, exporting = None, None
    if best := found.winner:
        (result,) = (record.result for record in trials.records if record.shown_path == best.result)
        folder = Path(shown_path(Path(result.subject.path)))
        if best.engine == LLAMA_CPP:
            statements.append((Topic.HEADLINE, f"It needs no export: its file is {folder}."))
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
    repeating = _command(
        "recommend", targets, {**keywords, "objective": None if objective == "decode" else objective}
    )
    stored = " These are the stored results, and `--force` measures again." * trials.were_stored
    provenance = " ".join(provenance_of([row for row in rows if row.workload] or rows)) + stored
    return Decision(
        found.ranked,
        found.winner,
        found.on_frontier,
        statements,
        rows,
        folder,
        exporting,
        repeating,
        provenance,
        drafted,
        objective,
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
        said += (
            f" The first {traffic.shared:,} are the same in all prompts. "
            "A server caches those, so it starts to answer sooner than the table says."
        )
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
    return command_line(name, arguments, keywords, all_settings())
