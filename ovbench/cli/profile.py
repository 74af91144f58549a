from typer import Context

from ovbench.cli.declared import taking
from ovbench.cli.shared import TableOrJson, VariantFolder

SETTINGS = taking("kernel kv_dtype inference_precision int8_form", single="context new_tokens batch threads")


def command(flags: Context, folder: VariantFolder, output_format: TableOrJson = "table") -> None:
    """Show where a token's time goes."""
    import json

    from ovbench.artifacts.locks import held
    from ovbench.bench.request import Request
    from ovbench.inspection.profiles import profile_rows, profile_table
    from ovbench.system.errors import require_choice

    output_format = require_choice("format", output_format, ("table", "json"))
    request = Request.of(flags.obj | {"workload": "generate"}, times=True)
    with held(folder) as variant:
        rows = profile_rows(variant, request)
    print(json.dumps(rows, indent=1) if output_format == "json" else profile_table(rows))
