from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ovbench.cli.shared import TableOrJson


def command(
    old: Annotated[Path, Argument(help="Results to hold the new ones against: a file or a folder.")],
    new: Annotated[Path, Argument(help="Results of the same command, made later.")],
    fail_slower: Annotated[
        str, Option(metavar="PERCENT", help="Fail when measurably slower by more.")
    ] = "10",
    fail_perplexity: Annotated[
        str, Option(metavar="PERCENT", help="Fail when perplexity rises by more.")
    ] = "1",
    output_format: TableOrJson = "table",
) -> None:
    """Fail when new results are slower or worse than old ones."""
    import dataclasses
    import json

    from ovbench.decision.changes import changes_table
    from ovbench.decision.comparison import compare
    from ovbench.errors import require_choice
    from ovbench.results.store import load_records
    from ovbench.settings import percent_flag

    require_choice("format", output_format, ("table", "json"))
    limits = (percent_flag("--fail-slower", fail_slower), percent_flag("--fail-perplexity", fail_perplexity))
    before, after = ([record.result for record in load_records([path])] for path in (old, new))
    changes = compare(before, after, *limits)
    as_json = [dataclasses.asdict(change) for change in changes]
    print(json.dumps(as_json, indent=1) if output_format == "json" else changes_table(changes))
    if any(change.fails for change in changes):
        raise Exit(1)
