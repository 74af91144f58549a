"""The work of `export`: a variant that stands alone, and describes itself from what was measured of it."""

import json
from collections.abc import Sequence
from pathlib import Path

from ovbench.reporting import markdown
from ovbench.reporting.columns import change
from ovbench.reporting.footnotes import circumstances, pressing_notes
from ovbench.reporting.layout import sections
from ovbench.results.fields import Row
from ovbench.results.rows import make_rows
from ovbench.results.store import read_records
from ovbench.runtime.export import export_variant
from ovbench.runtime.snippets import GENERATE_FILE, SERVE_FILE
from ovbench.runtime.variant import Variant
from ovbench.system.console import format_bytes, warn

_OPTIMUM = """from optimum.intel import OVModelForCausalLM

model = OVModelForCausalLM.from_pretrained("PATH_OF_THIS_FOLDER")"""


def usual_export_folder(model: str, variant: str, kernel: str = "stock") -> Path:
    return Path("exports", f"{model}-{variant}" + f"-{kernel}" * (kernel != "stock"))


def export_described(
    variant: Variant, out: Path, kernel: str, int8_form: str | None, results: Path, **options: bool
) -> None:
    rows = _measured(variant, kernel, results)
    cautions = _cautions(variant, rows)
    for caution in cautions:
        warn(caution)

    def describe(draft: Path) -> str:
        return markdown.document(
            f"# {markdown.escaped(f'{variant.model}, {variant.name}')}",
            *(f"**Warning.** {markdown.prose(caution)}" for caution in cautions),
            markdown.bullets(_facts(variant, kernel)),
            *_recipe(variant),
            *_measurements(rows),
            *_loading(draft, kernel),
        )

    export_variant(variant, out, kernel, int8_form, _settings(rows), describe, **options)


def _measured(variant: Variant, kernel: str, results: Path) -> list[Row]:
    """Of these very weights on this kernel: for each workload, the rows of its newest run."""
    records, subject = read_records([results])[0] if results.is_dir() else [], variant.subject()
    own = {
        record.shown_path
        for record in records
        if (record.result.subject.fingerprint, record.result.subject.checksum)
        == (subject.fingerprint, subject.checksum)
    }
    rows = [
        row
        for row in make_rows(records)
        if row["result"] in own and (row["kernel"], row["status"]) == (kernel, "ok")
    ]
    newest = {(row["workload"], bool(row["task"])): row["run"] for row in rows}
    return [
        row
        for row in rows
        if row["run"] == newest[row["workload"], bool(row["task"])] and row["workload"] != "step"
    ] or rows


def _cautions(variant: Variant, rows: Sequence[Row]) -> list[str]:
    if variant.synthetic:
        return [f"{variant.name} has synthetic weights. It is for timing only, and its answers are noise."]
    worst = max((row["perplexity_increase"] for row in rows if row["degraded"]), default=None)
    return (
        [f"{variant.name} is degraded: its perplexity is {change(worst)} against its source's."]
        if worst
        else []
    )


def _settings(rows: Sequence[Row]) -> dict[str, str]:
    """Those that it was timed with. bf16 is left to OpenVINO, which picks it where the CPU has it."""
    row = next((row for row in reversed(rows) if row["workload"] in ("generate", "serve")), None)
    named = {"INFERENCE_PRECISION_HINT": "inference_precision", "KV_CACHE_PRECISION": "kv_dtype"}
    return {name: row[key] for name, key in named.items() if row and row[key] in ("f32", "f16", "u8", "u4")}


def _facts(variant: Variant, kernel: str) -> list[str]:
    manifest, audit = variant.manifest, variant.audit
    facts = [
        f"This is OpenVINO IR with {audit.weight_bits:.1f} bits a linear weight and "
        f"{audit.sparsity:.0%} zeros, from a variant of {format_bytes(audit.weight_bytes)}."
    ]
    if manifest:
        source, text = manifest.source, manifest.calibration
        facts.append(
            f"Its source is {source.reference}{f' at {source.revision}' * bool(source.revision)}, "
            "whose licence holds for it too."
        )
        facts += [f"It was calibrated on {text.name} (sha256 {text.sha256[:8]})."] if text else []
        facts += [
            f"ovbench {manifest.versions.get('ovbench')} built it, with the fingerprint "
            f"{manifest.fingerprint[:16]}.",
            *manifest.notes,
        ]
    if kernel != "stock":
        facts.append(
            f"It runs on ovbench's {kernel} kernel, whose library here needs Linux, this CPU's "
            "architecture, and the OpenVINO release that it was exported with."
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
        for own in sections(rows)
        for part in (f"**{markdown.escaped(own.heading)}**", markdown.table(own))
    ]
    against = [
        f"Gains are against {name}."
        for name in dict.fromkeys(row["baseline"] for row in rows if row["baseline"])
    ]
    lacking = [
        f"Its {what} was not measured. `ovbench {command}` does that."
        for what, key, command in (("speed", "latency_ms", "run"), ("quality", "perplexity", "eval"))
        if not any(row[key] for row in rows)
    ]
    notes = pressing_notes(
        [row | {"degraded": None, "synthetic": None} for row in rows], "`ovbench report --details` shows"
    )
    return ["## Measured", *tables, markdown.bullets([*against, *circumstances(rows), *notes, *lacking])]


def _loading(draft: Path, kernel: str) -> list[str]:
    parts = ["## Loading it"]
    if (draft / GENERATE_FILE).exists():
        parts += [
            f"Install `openvino-genai`. `{GENERATE_FILE}` answers one prompt, and `{SERVE_FILE}` many "
            "at once by continuous batching. This is the first:",
            markdown.code((draft / GENERATE_FILE).read_text()),
        ]
    else:
        parts.append("It has no tokenizer for OpenVINO GenAI, so give it token ids.")
    return parts + (["With optimum-intel:", markdown.code(_OPTIMUM)] if kernel == "stock" else [])
