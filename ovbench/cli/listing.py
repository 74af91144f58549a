from pathlib import Path

from ovbench.cli.shared import Models


def command(out: Models = Path("models")) -> None:
    """List recipes, cards and built variants."""
    from ovbench.report.inventory import inventory

    print(inventory(out))
