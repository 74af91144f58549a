from typing import Annotated

from typer import Option

from ovbench.cli.shared import VariantFolder


def command(
    folder: VariantFolder,
    context: Annotated[int, Option(min=2, metavar="N", help="Tokens in the cache, with the new one.")] = 512,
    batch: Annotated[int, Option(min=1, metavar="N", help="Sequences at once.")] = 1,
    data_shape: Annotated[str | None, Option(metavar="TEMPLATE", help="Expand this template.")] = None,
    workload: Annotated[str, Option(metavar="NAME", help="benchmark_app times only step.")] = "step",
) -> None:
    """Print the -data_shape string for benchmark_app."""
    from ovbench.artifacts.variant import Variant
    from ovbench.engines.benchmark_app.shapes import data_shape_entries, step_group
    from ovbench.models.config import require_within_limit
    from ovbench.system.errors import InputError

    if workload.lower() != "step":
        raise InputError(
            f"benchmark_app times only `step`. `ovbench run --workload {workload}` needs no shapes."
        )
    variant = Variant.open(folder)
    require_within_limit(variant.config, variant.model, context, None)
    print(",".join(data_shape_entries(step_group(variant.ir, batch, context, data_shape))))
