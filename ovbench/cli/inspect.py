from typing import Annotated

from typer import Option

from ovbench.cli.shared import VariantFolder


def command(
    folder: VariantFolder,
    output_format: Annotated[str, Option("--format", metavar="FORMAT", help="table or json.")] = "table",
) -> None:
    """Audit the types, zeros and bytes of each layer."""
    from ovbench.errors import OvbenchError, require_choice
    from ovbench.report.inspection import audit_json, audit_table
    from ovbench.runtime.variant import Variant

    require_choice("format", output_format, ("table", "json"))
    variant = Variant.open(folder)
    audit = variant.audit_afresh()
    print(audit_json(variant, audit) if output_format == "json" else audit_table(variant, audit))
    if variant.manifest and variant.manifest.audit.layers != audit.layers:
        raise OvbenchError(
            f"The weights in {folder} have changed since it was built. Rebuild it with --force."
        )
