"""The work of `export`: a variant that stands alone, and describes itself from what was measured of it."""

import json
import platform
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from ovbench.artifacts.drafts import draft_name
from ovbench.artifacts.export import ExportOptions, export_variant
from ovbench.artifacts.programs import GENERATE_FILE, REQUIREMENTS_FILE, SERVE_FILE, pinned_packages
from ovbench.artifacts.server.deployment import Deployment
from ovbench.artifacts.server.drafts import LOOKUP, OFF, USUAL_GUESSES
from ovbench.artifacts.variant import Variant
from ovbench.engines.genai.drafting import DraftSettings
from ovbench.engines.genai.engine import GenAiSettings
from ovbench.engines.openvino.family import OpenVinoSettings
from ovbench.engines.openvino.precision import AUTO
from ovbench.reporting import markdown
from ovbench.reporting.columns import change
from ovbench.reporting.footnotes import circumstances, pressing_notes
from ovbench.reporting.layout import sections
from ovbench.reporting.verdicts import finding
from ovbench.results.budget import checks_in
from ovbench.results.fields import Row, known
from ovbench.results.rows import make_rows
from ovbench.results.schema import Case, Subject
from ovbench.results.store import Record, read_records
from ovbench.system.console import format_bytes, warn
from ovbench.system.errors import InputError

_CURL = """curl http://127.0.0.1:8000/v1/completions -d '{"prompt": "The capital of France is"}'"""
_OPTIMUM = """from optimum.intel import OVModelForCausalLM

model = OVModelForCausalLM.from_pretrained("PATH_OF_THIS_FOLDER")"""


def export_described(
    variant: Variant, out: Path, options: ExportOptions, named: GenAiSettings, results: Path
) -> None:
    if len(named.kv_dtype or ()) > 1:
        raise InputError("An export has one cache. Give one --kv-dtype.")
    records = read_records([results])[0] if results.is_dir() else []
    rows = _measured(variant, options.kernel, named, records)
    draft, guesses = _draft_for(named, rows, records)
    rows = [row for row in rows if row.draft in (None, _name_of(draft))]
    options = replace(options, draft=draft)
    cautions = _cautions(variant, rows)
    for caution in cautions:
        warn(caution)

    def describe(draft: Path, deployment: Deployment) -> str:
        return markdown.document(
            f"# {markdown.escaped(f'{variant.model}, {variant.name}')}",
            *(f"**Warning.** {markdown.prose(caution)}" for caution in cautions),
            markdown.bullets(_facts(variant, options.kernel)),
            *_recipe(variant),
            *_measurements(rows),
            *_loading(draft, deployment),
        )

    export_variant(
        variant, out, options, _settings(rows, named), _of_load(rows) | {"draft_tokens": guesses}, describe
    )


def _measured(variant: Variant, kernel: str, named: OpenVinoSettings, records: Sequence[Record]) -> list[Row]:
    """Of this very model, with the export's kernel and settings: for each workload, its newest run's rows."""
    (cache,), subject = named.kv_dtype or [named.plugin_config.get("KV_CACHE_PRECISION")], variant.subject()
    wanted = Case(model="", variant="", engine="", kv_dtype=cache).quantized_cache
    matching = {
        record.shown_path
        for record in records
        if _is_of(record.result.subject, subject, variant)
        and record.result.case.quantized_cache == wanted
        and json.loads(record.result.case.runtime.load_config or "{}") == named.plugin_config
    }
    rows = [
        row
        for row in make_rows(records)
        if row.result in matching and (row.kernel, row.status) == (kernel, "ok")
    ]
    deployed = [row for row in rows if row.workload != "step"] or rows
    precision = _precision(deployed, named) or next((row.inference_precision for row in deployed[-1:]), None)
    rows = [row for row in deployed if row.inference_precision == precision]
    newest = {(row.workload, bool(row.task), row.prompts): row.run for row in rows}
    return [row for row in rows if row.run == newest[row.workload, bool(row.task), row.prompts]]


def _draft_for(
    named: DraftSettings, rows: Sequence[Row], records: Sequence[Record]
) -> tuple[Variant | str | None, int]:
    """With its guesses. What is left open comes from the draft that was measured to gain most."""
    if len(named.draft) > 1:
        raise InputError("An export has one draft. Give one --draft.")
    (asked,) = named.draft or [OFF]
    timed = sorted(
        (row for row in rows if row.draft and row.phase != "prefill"),
        key=lambda row: -(row.draft_speedup or 0),
    )
    if asked == AUTO:
        if not timed:
            raise InputError("No draft was timed for it. Run `ovbench run --draft auto` first, or name one.")
        paths = {record.shown_path: record.result.executed.draft_path for record in records}
        gains = (timed[0].draft_speedup_low or 0) > 1
        asked = (paths[known(timed[0].result)] or known(timed[0].draft)) if gains else OFF
    if asked == OFF:
        return None, USUAL_GUESSES
    draft = asked if asked == LOOKUP else Variant.open(Path(asked).expanduser())
    return draft, named.draft_tokens or next(
        (known(row.draft_tokens) for row in timed if row.draft == _name_of(draft)), USUAL_GUESSES
    )


def _name_of(draft: Variant | str | None) -> str | None:
    return draft_name(draft) if isinstance(draft, Variant) else draft


def _is_of(measured: Subject, subject: Subject, variant: Variant) -> bool:
    """An older result may lack the last two."""
    is_as_built = not (variant.manifest and variant.manifest.is_redescribed)
    return (
        measured.fingerprint == subject.fingerprint
        and measured.checksum in (None, subject.checksum)
        and (measured.description == subject.description or (measured.description is None and is_as_built))
    )


def _precision(rows: Sequence[Row], named: OpenVinoSettings) -> str | None:
    """The one that was named, or else that of the newest score."""
    given = named.inference_precision or named.plugin_config.get("INFERENCE_PRECISION_HINT", AUTO)
    scored = (row.inference_precision for row in reversed(rows) if row.perplexity or row.task)
    return next(scored, None) if given == AUTO else given


def _cautions(variant: Variant, rows: Sequence[Row]) -> list[str]:
    if variant.synthetic:
        return [f"{variant.name} has synthetic weights. It is for timing only, and its answers are noise."]
    scored = [row for row in rows if row.perplexity and not row.reference_model]
    newest = [row for row in scored if row.run == scored[-1].run]  # Its limit is the one that counts.
    if not (
        worst := max(
            (row for row in newest if row.degraded),
            key=lambda row: row.perplexity_increase or 0,
            default=None,
        )
    ):
        return []
    past = [finding(check) for check in checks_in(worst) if check.is_past and check.measure != "perplexity"]
    rise = f"its perplexity is {change(known(worst.perplexity_increase))} against its source's"
    return [f"{variant.name} is degraded: {'; '.join([rise, *past[:1]])}."]


def _settings(rows: Sequence[Row], named: OpenVinoSettings) -> dict[str, str]:
    """Those that were named or scored. A scored bf16 is left to OpenVINO, as not every CPU has it."""
    settings, precision = {"KV_CACHE_PRECISION": "f16"} | named.plugin_config, _precision(rows, named)
    if precision and (precision != "bf16" or named.inference_precision == precision):
        settings["INFERENCE_PRECISION_HINT"] = precision
    pinned = {row.threads for row in rows if row.workload and row.cpus and not row.sockets}
    if len(pinned) == 1 and all(row.cpus for row in rows if row.workload):
        settings["INFERENCE_NUM_THREADS"] = str(*pinned)
    return settings | ({"KV_CACHE_PRECISION": named.kv_dtype[0]} if named.kv_dtype else {})


def _of_load(rows: Sequence[Row]) -> dict[str, int]:
    """The server's settings, from the largest load that kept its SLO."""
    loads = [row for row in rows if row.phase == "serve" and row.slo_met is not False]
    if not (load := max(loads, key=lambda row: row.users or 0, default=None)):
        return {}
    in_flight = (load.users or 0) if load.think_time is None else 0
    return {
        "cache_tokens": load.cache_tokens or 0,
        "batched_tokens": load.batched_tokens or max(Deployment.batched_tokens, 2 * in_flight),
        "max_requests": max(Deployment.max_requests, 2 * in_flight),
    }


def _facts(variant: Variant, kernel: str) -> list[str]:
    manifest, audit = variant.manifest, variant.audit
    facts = [
        f"This is OpenVINO IR with {audit.weight_bits:.1f} bits a linear weight and "
        f"{audit.sparsity:.0%} zeros, from a variant of {format_bytes(audit.weight_bytes)}."
    ]
    if manifest:
        source, text = manifest.source, manifest.calibration
        local = f"{Path(source.reference).name} (hash {source.sha256[:8]})"  # Its path is the user's own.
        origin = f"{source.reference} at {source.revision}" if source.revision else local
        facts.append(f"Its source is {origin}, whose licence holds for it too.")
        facts += [f"It was calibrated on {text.name} (sha256 {text.sha256[:8]})."] if text else []
        facts += [
            f"ovbench {manifest.versions.get('ovbench')} built it, with the fingerprint "
            f"{manifest.fingerprint[:16]}.",
            *manifest.notes,
        ]
    if kernel != "stock":
        facts.append(
            f"It runs on ovbench's {kernel} kernel, whose library needs exactly OpenVINO "
            f"{metadata.version('openvino')}, and Linux on {platform.machine()} with "
            f"{' '.join(platform.libc_ver())} or later."
        )
    return facts


def _recipe(variant: Variant) -> list[str]:
    recipe = variant.manifest.recipe if variant.manifest else None
    lines = [f"{step}: {json.dumps(settings)}" for step, settings in (recipe or {}).items()]
    return (
        ["## Recipe", markdown.code("\n".join(lines)) or "It has no step: the weights are the source's."]
        if variant.manifest
        else []
    )


def _measurements(rows: Sequence[Row]) -> list[str]:
    tables = [
        part
        for section in sections(rows)
        for part in (f"**{markdown.escaped(section.heading)}**", markdown.table(section))
    ]
    against = [
        f"Gains are against {name}." for name in dict.fromkeys(row.baseline for row in rows if row.baseline)
    ]
    lacking = [
        f"Its {what} was not measured. `ovbench {command}` does that."
        for what, key, command in (("speed", "latency_ms", "run"), ("quality", "perplexity", "eval"))
        if not any(row.get(key) for row in rows)
    ]
    notes = pressing_notes(
        [replace(row, degraded=None, synthetic=None) for row in rows], "`ovbench report --details` shows"
    )
    return ["## Measured", *tables, markdown.bullets([*against, *circumstances(rows), *notes, *lacking])]


def _loading(draft: Path, deployment: Deployment) -> list[str]:
    parts = [
        "## Loading it",
        f"`pip install -r {REQUIREMENTS_FILE}` installs {', '.join(pinned_packages(serves=False))}, "
        "and the server's libraries.",
    ]
    if (draft / GENERATE_FILE).exists():
        many = "at once by continuous batching" if deployment.is_paged else "in turn"
        parts += [
            f"`python {SERVE_FILE}` serves OpenAI's API at http://127.0.0.1:8000/v1, and answers "
            f"requests {many}. `--help` has its flags, and the `Dockerfile` runs it too. "
            "On an address that others can reach, it needs a key in `OVBENCH_API_KEY`.",
            markdown.code(_CURL),
            "With these versions, both programs agreed with the stored graph, on a short and a long prompt. "
            f"`{GENERATE_FILE}` answers one prompt:",
            markdown.code((draft / GENERATE_FILE).read_text()),
        ]
    else:
        parts.append("It has no tokenizer for OpenVINO GenAI, so give it token ids.")
    if deployment.draft:
        kind = "the prompt" if deployment.draft == LOOKUP else f"the small model in `{deployment.draft}`"
        parts.append(f"For greedy requests, {kind} gives {deployment.draft_tokens} guesses a pass.")
    if deployment.graph_folder:
        parts.append(f"Give GenAI the graph in `{deployment.graph_folder}`, which is made for it.")
    return parts + ([] if deployment.library else ["With optimum-intel:", markdown.code(_OPTIMUM)])
