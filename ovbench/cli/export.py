from pathlib import Path
from typing import Annotated

from typer import Option

from ovbench.cli.shared import Int8Form, TrustRemoteCode, VariantFolder


def command(
    folder: VariantFolder,
    kernel: Annotated[str, Option(metavar="NAME", help="stock, or sparse with its library.")] = "stock",
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: exports/<model>-<variant>]")] = None,
    int8_form: Int8Form = None,
    last_logits: Annotated[
        bool, Option("--last-logits", help="Compute only the last token's logits, as `prefill` does.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace an earlier export.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a variant for deployment, as `generate` times it."""
    from typing import get_args

    from ovbench import options
    from ovbench.errors import require_choice
    from ovbench.runtime.export import export_variant
    from ovbench.runtime.variant import Variant

    require_choice("kernel", kernel, get_args(options.Kernel))
    if int8_form:
        require_choice("int8 form", int8_form, get_args(options.Int8Form))
    variant = Variant.open(folder)
    out = out or Path("exports", f"{variant.model}-{variant.name}")
    export_variant(
        variant,
        out,
        kernel=kernel,
        int8_form=int8_form,
        last_logits=last_logits,
        force=force,
        trust_remote_code=trust_remote_code,
    )
    print(out)
