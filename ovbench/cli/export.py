from pathlib import Path
from typing import Annotated

from typer import Context, Option

from ovbench.cli.declared import taking
from ovbench.cli.shared import VariantFolder

SETTINGS = taking("int8_form trust_remote_code")


def command(
    flags: Context,
    folder: VariantFolder,
    kernel: Annotated[
        str, Option(metavar="NAME", help="stock, or packed or sparse with our library.")
    ] = "stock",
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: exports/<model>-<variant>]")] = None,
    last_logits: Annotated[
        bool, Option("--last-logits", help="Compute only the last token's logits, as `prefill` does.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace an earlier export.")] = False,
) -> None:
    """Write a variant for deployment, as `generate` times it."""
    from ovbench.engines.openvino.family import OpenVinoSettings
    from ovbench.errors import require_choice
    from ovbench.runtime.export import export_variant
    from ovbench.runtime.graph_set import KERNELS
    from ovbench.runtime.locks import held

    kernel = require_choice("kernel", kernel, KERNELS)
    form, trusted = OpenVinoSettings.take(flags.obj).int8_form, flags.obj["trust_remote_code"]
    with held(folder) as variant:
        out = out or Path("exports", f"{variant.model}-{variant.name}")
        export_variant(
            variant, out, kernel, form, last_logits=last_logits, force=force, trust_remote_code=trusted
        )
    print(out)
