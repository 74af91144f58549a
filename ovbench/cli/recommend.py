from typing import Annotated

from typer import Argument, Context, Exit, Option

from ovbench.cli.declared import taking
from ovbench.cli.shared import TableOrJson

SETTINGS = taking(
    "recipe gguf kernel inference_precision schedule rounds precision time_budget data window windows "
    "results out calibration chat set force revision trust_remote_code",
    single="context new_tokens batch threads",
)


def command(
    flags: Context,
    target: Annotated[str, Argument(help="A source or a model folder.")],
    max_perplexity_increase: Annotated[str, Option(metavar="PERCENT", help="The quality budget.")] = "5",
    output_format: TableOrJson = "table",
) -> None:
    """Name the fastest variant within a quality budget.

    Without --recipe, it tries fp32, int8, w8a8, w8a8-dynamic, w4a8, w8a8-sparse50 and w8a8-sparse70.
    --gguf adds llama.cpp to these.
    """
    import json

    from ovbench.decision.trying import try_candidates
    from ovbench.errors import require_choice
    from ovbench.reporting.footnotes import footnotes
    from ovbench.system.terminal import terminal_table, wrap

    output_format = require_choice("format", output_format, ("table", "json"))
    found, rows = try_candidates(target, flags.obj | {"max_perplexity_increase": max_perplexity_increase})
    if output_format == "json":
        print(json.dumps(found.rows, indent=1))
    else:
        print(*map(wrap, found.sentences), "", terminal_table(found.section().columns), "", sep="\n")
        print(*map(wrap, footnotes([row for row in rows if row["phase"] != "prefill"])), sep="\n")
    if not found.found:
        raise Exit(1)
