from typing import Annotated

from typer import Argument, Context, Option

from ovbench import api
from ovbench.cli.declared import taking

SETTINGS = taking("recipe gguf imatrix out calibration chat set synthetic force revision trust_remote_code")


def command(
    flags: Context,
    source: Annotated[str | None, Argument(help="A Hub id, a checkpoint folder or a card.")] = None,
    name: Annotated[
        str | None, Option(metavar="VARIANT", help="The variant's name.  [default: its recipe's]")
    ] = None,
) -> None:
    """Build variants of a model as OpenVINO IR, or with --gguf as files for llama.cpp."""
    print(*api.compress(source, name=name, **flags.obj), sep="\n")
