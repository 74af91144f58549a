from pathlib import Path
from typing import Annotated

from typer import Context, Option

from ovbench import api
from ovbench.cli.declared import taking
from ovbench.cli.shared import VariantFolder

SETTINGS = taking("int8_form kv_dtype inference_precision load_config draft draft_tokens trust_remote_code")


def command(
    flags: Context,
    folder: VariantFolder,
    kernel: Annotated[
        str, Option(metavar="NAME", help="stock, or packed or sparse with our library.")
    ] = "stock",
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The folder to write.  [default: exports/<model>-<variant>[-<kernel>]]"),
    ] = None,
    results: Annotated[
        Path, Option(metavar="DIR", help="Where its measurements are, for its README.")
    ] = Path("results"),
    last_logits: Annotated[
        bool, Option("--last-logits", help="Compute only the last token's logits, as `prefill` does.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace an earlier export's own files.")] = False,
) -> None:
    """Write a variant for deployment, and check that it is the model that is scored."""
    print(
        api.export(
            folder, kernel=kernel, out=out, last_logits=last_logits, force=force, results=results, **flags.obj
        )
    )
