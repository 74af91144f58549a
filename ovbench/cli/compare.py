from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ovbench.cli.shared import TableOrJson
from ovbench.system.console import say


def command(
    old: Annotated[Path, Argument(help="Results to hold the new ones against: a file or a folder.")],
    new: Annotated[Path, Argument(help="Results of the same command, made later.")],
    fail_slower: Annotated[
        str | None, Option(metavar="PERCENT", help="Fail when measurably slower by more.  [default: 10%]")
    ] = None,
    fail_perplexity: Annotated[
        str | None, Option(metavar="PERCENT", help="Fail when perplexity rises by more.  [default: 1%]")
    ] = None,
    output_format: TableOrJson = "table",
) -> None:
    """Fail when new results are slower or worse than old ones.

    A limit that you give also fails when there is nothing to hold against it.
    """
    import dataclasses
    import json

    from ovbench.decision.changes import changes_table
    from ovbench.decision.comparison import compare
    from ovbench.errors import require_choice
    from ovbench.results.store import load_records
    from ovbench.settings import percent_flag

    output_format = require_choice("format", output_format, ("table", "json"))
    given = {"--fail-slower": fail_slower, "--fail-perplexity": fail_perplexity}
    limits = [None if value is None else percent_flag(flag, value) for flag, value in given.items()]
    before, after = ([record.result for record in load_records([path])] for path in (old, new))
    changes = compare(before, after, *limits)
    as_json = [dataclasses.asdict(change) for change in changes]
    print(json.dumps(as_json, indent=1) if output_format == "json" else changes_table(changes))
    if all(change.measure != "perplexity" for change in changes):
        say("Perplexity was not checked, as OLD has no score. `ovbench run --eval` adds one.")
    if any(change.fails for change in changes):
        raise Exit(1)
