from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from ovbench import api
from ovbench.cli.declared import taking
from ovbench.cli.shared import TableOrJson
from ovbench.system.console import say

SETTINGS = taking(
    "engine workload batch context new_tokens threads kernel kv_dtype inference_precision "
    "rounds seconds precision time_budget time_limit data window windows results"
)


def command(
    flags: Context,
    old: Annotated[Path, Argument(help="Results to hold the new ones against: a file or a folder.")],
    new: Annotated[Path, Argument(help="Results of the same command, made later.")],
    interleave: Annotated[
        bool,
        Option("--interleave", help="OLD and NEW are variants or model folders: time them now, by turns."),
    ] = False,
    fail_slower: Annotated[
        str | None, Option(metavar="PERCENT", help="Fail when measurably slower by more.  [default: 10%]")
    ] = None,
    fail_perplexity: Annotated[
        str | None, Option(metavar="PERCENT", help="Fail when perplexity rises by more.  [default: 1%]")
    ] = None,
    output_format: TableOrJson = "table",
) -> None:
    """Fail when new results are slower or worse than old ones.

    A limit that you give also fails when there is nothing to hold against it. The flags of `run` are for
    --interleave.
    """
    import json

    from ovbench.decision.changes import changes_table
    from ovbench.decision.comparison import Change
    from ovbench.system.errors import require_choice

    output_format = require_choice("format", output_format, ("table", "json"))
    limits = {"fail_slower": fail_slower, "fail_perplexity": fail_perplexity}
    as_json = api.compare(old, new, interleave=interleave, **limits, **flags.obj)
    changes = [Change(**change) for change in as_json]
    print(
        json.dumps(as_json, indent=1)
        if output_format == "json"
        else changes_table(changes, interleaved=interleave)
    )
    if all(change.measure != "perplexity" for change in changes):
        remedy = (
            "--fail-perplexity scores both." if interleave else "OLD has no score: `run --eval` adds one."
        )
        say(f"Perplexity was not checked. {remedy}")
    if any(change.fails for change in changes):
        raise Exit(1)
