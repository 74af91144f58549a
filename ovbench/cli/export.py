from pathlib import Path
from typing import Annotated

from typer import Context, Option

from ovbench import api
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
    results: Annotated[
        Path, Option(metavar="DIR", help="Where its measurements are, for its README.")
    ] = Path("results"),
    last_logits: Annotated[
        bool, Option("--last-logits", help="Compute only the last token's logits, as `prefill` does.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace an earlier export.")] = False,
) -> None:
    """Write a variant for deployment, as `generate` times it."""
    print(
        api.export(
            folder, kernel=kernel, out=out, last_logits=last_logits, force=force, results=results, **flags.obj
        )
    )
