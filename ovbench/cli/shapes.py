from typing import Annotated

from typer import Option

from ovbench.cli.shared import VariantFolder


def command(
    folder: VariantFolder,
    workload: Annotated[
        str, Option(metavar="NAME", help="step, or generate for the stateful decode sequence.")
    ] = "step",
    context: Annotated[int, Option(min=2, metavar="N", help="Tokens in the prompt or cache.")] = 512,
    batch: Annotated[int, Option(min=1, metavar="N", help="Sequences at once.")] = 1,
    new_tokens: Annotated[int, Option(min=2, max=1 << 24, metavar="N", help="Tokens to generate.")] = 32,
    data_shape: Annotated[
        str | None, Option(metavar="TEMPLATE", help="Expand this template, for step.")
    ] = None,
) -> None:
    """Print the -data_shape string for benchmark_app."""
    from ovbench.engines.shapes import data_shape_entries, decode_groups, stateful_ports, step_group
    from ovbench.errors import require_choice
    from ovbench.models.config import require_within_limit
    from ovbench.runtime.variant import Variant

    workload = require_choice("workload", workload, ("step", "generate"))
    variant = Variant.open(folder)
    require_within_limit(
        variant.config, variant.model, context, new_tokens if workload == "generate" else None
    )
    if workload == "step":
        groups = [step_group(variant.ir, batch, context, data_shape)]
    else:
        groups = decode_groups(stateful_ports(variant.ir), batch, context, new_tokens)
    print(",".join(data_shape_entries(groups)))
