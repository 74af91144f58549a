import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from ovbench import api
from ovbench.cli import shared
from ovbench.cli.declared import taking
from ovbench.system.console import say

SETTINGS = taking("sockets threads time_limit results out force trust_remote_code")


def command(
    invocation: Context,
    file: Annotated[
        str, Argument(help="A YAML matrix, an xFasterTransformer case list, or a name from `ovbench list`.")
    ],
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the cases, what they build and what is skipped.")
    ] = False,
    coverage: Annotated[bool, Option("--coverage", help="Print models by recipes, and run nothing.")] = False,
    script: Annotated[
        Path | None, Option(metavar="FILE", help="Write the cases as one script, and run nothing.")
    ] = None,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Run the failed cases again.")] = False,
    delete_variants: Annotated[
        bool, Option("--delete-variants", help="Delete those that it built, once measured.")
    ] = False,
    executor: Annotated[str, Option(metavar="NAME", help="local or ray.")] = "local",
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The head of a Ray cluster.  [default: start one here]")
    ] = None,
    clearml: Annotated[bool, Option("--clearml", help="Log each case to ClearML.")] = False,
    output_format: shared.Format = "table",
) -> None:
    """Run a matrix of cases. The same command resumes it.

    Flags replace what the file says.
    """
    from ovbench.reporting.formats import renderer, text_of
    from ovbench.results.fields import Row
    from ovbench.sweeping import preview
    from ovbench.sweeping.running import open_sweep
    from ovbench.system.ownership import write_output

    flags = invocation.obj | {"file": file, "retry_failed": retry_failed, "delete_variants": delete_variants}
    flags |= {"executor": executor, "address": address, "clearml": clearml}
    render = renderer(output_format := output_format.lower())
    if not (dry_run or coverage or script):
        rows = [Row(**keys) for keys in api.sweep(**flags)]
        sys.stdout.write(render(rows))
        raise Exit(any(row.status == "failed" for row in rows))
    plan, options = open_sweep(**flags)
    if script:
        write_output(script, preview.as_script(plan), executable=True)
        say(f"Wrote {script}.")
    rows = preview.planned_rows(plan, options)
    if output_format not in ("table", "markdown"):
        sys.stdout.write(render(rows))
    elif coverage:
        sys.stdout.write(text_of(output_format, [preview.coverage_table(rows)], []))
    elif dry_run:
        table, reasons = preview.case_table(rows)
        disk = preview.disk_summary(rows, plan.building.out, plan.settings.delete_variants)
        sys.stdout.write(text_of(output_format, [table], [*reasons, disk]))
