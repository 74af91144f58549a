from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from ovbench.cli.declared import taking
from ovbench.cli.shared import TableOrJson

SETTINGS = taking("revision")


def command(
    flags: Context,
    target: Annotated[
        str, Argument(metavar="VARIANT|SOURCE", help="OpenVINO IR, or a checkpoint, Hub id or card.")
    ],
    output_format: TableOrJson = "table",
) -> None:
    """Audit a variant's layers, or say what a checkpoint is."""
    from ovbench.artifacts.variant import is_variant, variant_folders
    from ovbench.system.errors import require_choice

    output_format = require_choice("format", output_format, ("table", "json"))
    path = Path(target).expanduser()
    if is_variant(path) or (variant_folders(path) and not (path / "config.json").exists()):
        _inspect_variant(path, output_format)
    else:
        _inspect_source(target, flags.obj.get("revision"), output_format)


def _inspect_variant(folder: Path, output_format: str) -> None:
    from ovbench.artifacts.variant import Variant
    from ovbench.inspection.audit import audit_json, audit_table
    from ovbench.system.checksums import first_changed
    from ovbench.system.errors import OvbenchError

    variant = Variant.open(folder)
    audit = variant.audit_afresh()
    print(audit_json(variant, audit) if output_format == "json" else audit_table(variant, audit))
    stored = variant.manifest
    if stored and (stored.audit.layers != audit.layers or first_changed(folder, stored.checksums)):
        raise OvbenchError(
            f"The weights in {folder} have changed since it was built. Rebuild it with --force."
        )


def _inspect_source(reference: str, revision: str | None, output_format: str) -> None:
    import json

    from ovbench.inspection.source_facts import source_facts, source_table
    from ovbench.models.source import resolve_source
    from ovbench.system.errors import InputError

    facts = source_facts(resolve_source(reference, revision=revision))
    print(json.dumps(facts, indent=1) if output_format == "json" else source_table(facts))
    if facts["problem"]:
        raise InputError(facts["problem"])
