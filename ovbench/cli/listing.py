from pathlib import Path
from typing import Annotated

from typer import Option


def command(
    out: Annotated[Path, Option(metavar="DIR", help="Where variants are kept.")] = Path("models"),
) -> None:
    """List recipes, cards and built variants."""
    from ovbench.inspection.inventory import inventory

    print(inventory(out))
