from pathlib import Path

from ovbench import api
from ovbench.cli import shared


def command(
    targets: shared.Targets,
    recipe: shared.Recipes = None,
    data: shared.Data = None,
    window: shared.Window = None,
    windows: shared.Windows = None,
    kernel: shared.Kernels = None,
    results: shared.Results = Path("results"),
    output_format: shared.Format = "table",
    out: shared.Models = Path("models"),
    calibration: shared.Calibration = None,
    set: shared.Overrides = None,
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Measure the perplexity of variants."""
    shared.print_measured(api.evaluate, dict(locals()))
