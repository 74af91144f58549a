from typing import Annotated

from typer import Option


def command(
    output_format: Annotated[str, Option("--format", metavar="FORMAT", help="table or json.")] = "table",
) -> None:
    """Show what this machine can accelerate."""
    import json

    from ovbench.inspection.diagnosis import diagnose
    from ovbench.system.errors import require_choice
    from ovbench.system.terminal import Column, terminal_table

    output_format = require_choice("format", output_format, ("table", "json"))
    findings = diagnose()
    if output_format == "json":
        print(json.dumps(findings, indent=1))
    else:
        print(
            terminal_table(
                [Column("check", list(findings), False), Column("finding", list(findings.values()), False)]
            )
        )
