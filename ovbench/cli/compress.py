from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ovbench import api
from ovbench.cli.shared import (
    Calibration,
    Models,
    Overrides,
    Revision,
    Several,
    Synthetic,
    TrustRemoteCode,
    several,
)


def command(
    source: Annotated[
        str | None, Argument(help="A Hub id, a checkpoint folder or a card.", show_default=False)
    ] = None,
    recipe: Annotated[Several, several("Names from `ovbench list`, or YAML files.", "RECIPE")] = None,
    out: Models = Path("models"),
    calibration: Calibration = None,
    overrides: Overrides = None,
    name: Annotated[
        str | None, Option(metavar="VARIANT", help="Name the variant otherwise than its recipe.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace a variant that exists.")] = False,
    synthetic: Synthetic = False,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Build variants of a model as OpenVINO IR."""
    folders = api.compress(
        source,
        recipe or (),
        out=out,
        calibration=calibration,
        set=overrides or (),
        name=name,
        force=force,
        revision=revision,
        synthetic=synthetic,
        trust_remote_code=trust_remote_code,
    )
    print(*folders, sep="\n")
