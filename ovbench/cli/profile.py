from typing import Annotated

from typer import Option

from ovbench.cli import shared


def command(
    folder: shared.VariantFolder,
    kernel: shared.Kernels = None,
    context: Annotated[int, Option(min=2, metavar="N", help="Tokens in the prompt.")] = 512,
    new_tokens: Annotated[int, Option(min=2, metavar="N", help="Tokens to generate.")] = 32,
    batch: Annotated[int, Option(min=1, metavar="N", help="Sequences at once.")] = 1,
    threads: Annotated[int | None, Option(metavar="N", help="[default: the cores of one NUMA node]")] = None,
    kv_dtype: Annotated[
        str | None, Option(metavar="TYPE", help="f32, f16, bf16, u8 or u4.  [default: f16]")
    ] = None,
    int8_form: shared.Int8Form = None,
    output_format: Annotated[str, Option("--format", metavar="FORMAT", help="table or json.")] = "table",
) -> None:
    """Show where a token's time goes."""
    flags = {name: value for name, value in locals().items() if name not in ("folder", "output_format")}
    import json

    from ovbench.errors import require_choice
    from ovbench.options import RunOptions, parse_options
    from ovbench.report.profiles import profile_rows, profile_table
    from ovbench.runtime.variant import Variant

    require_choice("format", output_format, ("table", "json"))
    rows = profile_rows(Variant.open(folder), parse_options(RunOptions, flags | {"workload": "generate"}))
    print(json.dumps(rows, indent=1) if output_format == "json" else profile_table(rows))
