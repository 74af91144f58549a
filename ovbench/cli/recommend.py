from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ovbench import api
from ovbench.cli import shared

CANDIDATES = ("fp32", "int8", "w8a8", "w8a8-dynamic", "int4", "w8a8-sparse50", "w8a8-sparse70")


def command(
    target: Annotated[str, Argument(help="A source or a model folder.")],
    max_perplexity_increase: Annotated[str, Option(metavar="PERCENT", help="The quality budget.")] = "5",
    recipe: Annotated[shared.Several, shared.several(f"[default: {', '.join(CANDIDATES)}]", "RECIPE")] = None,
    context: Annotated[int, Option(metavar="N", help="Tokens in the prompt.")] = 512,
    new_tokens: Annotated[int, Option(metavar="N", help="Tokens to generate.")] = 32,
    batch: Annotated[int, Option(metavar="N", help="Sequences at once.")] = 1,
    threads: Annotated[int | None, Option(metavar="N", help="[default: the cores of one NUMA node]")] = None,
    rounds: shared.Rounds = 3,
    precision: shared.Precision = None,
    data: shared.Data = None,
    window: shared.Window = None,
    windows: shared.Windows = None,
    results: shared.Results = Path("results"),
    output_format: Annotated[str, Option("--format", metavar="FORMAT", help="table or json.")] = "table",
    out: shared.Models = Path("models"),
    calibration: shared.Calibration = None,
    set: shared.Overrides = None,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Name the fastest variant within a quality budget."""
    flags = {name: value for name, value in locals().items() if name not in ("target", "output_format")}
    import json

    from ovbench.bench.session import buildable_recipes
    from ovbench.errors import require_choice
    from ovbench.options import RunOptions, parse_options
    from ovbench.report.footnotes import footnotes
    from ovbench.report.formats import terminal_table, wrap
    from ovbench.report.recommendation import recommend

    require_choice("format", output_format, ("table", "json"))
    flags |= {"workload": "generate", "seconds": 1, "eval": True, "recipe": recipe or CANDIDATES}
    options = parse_options(RunOptions, flags)
    assert options.max_perplexity_increase is not None
    rows = api.run(target, **flags | {"recipe": recipe or buildable_recipes(target, options)})
    found = recommend(rows, options.max_perplexity_increase)
    if output_format == "json":
        print(json.dumps(found.rows, indent=1))
    else:
        print(*map(wrap, found.sentences), "", terminal_table(found.section().columns), "", sep="\n")
        print(*map(wrap, footnotes([row for row in rows if row["phase"] != "prefill"])), sep="\n")
    if not found.found:
        raise Exit(1)
