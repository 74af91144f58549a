from pathlib import Path
from typing import Annotated

from ovbench import api
from ovbench.cli import shared
from ovbench.cli.shared import Several, several


def command(
    targets: shared.Targets,
    recipe: shared.Recipes = None,
    data: shared.Data = None,
    window: shared.Window = None,
    windows: shared.Windows = None,
    max_perplexity_increase: shared.MaxIncrease = None,
    reference: shared.Reference = True,
    tasks: shared.Tasks = None,
    limit: shared.Limit = None,
    num_fewshot: shared.Fewshot = None,
    batch_size: shared.BatchSize = "1",
    max_model_len: shared.MaxModelLength = None,
    add_bos_token: shared.AddBos = False,
    kernel: shared.Kernels = None,
    engine: Annotated[
        Several, several("openvino, or torch for the source itself.  [default: openvino]", "ENGINE")
    ] = None,
    device: shared.Devices = None,
    dtype: shared.Dtypes = None,
    time_limit: shared.TimeLimit = None,
    results: shared.Results = Path("results"),
    output_format: shared.Format = "table",
    out: shared.Models = Path("models"),
    calibration: shared.Calibration = None,
    set: shared.Overrides = None,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Score variants: perplexity, agreement, lm-eval's tasks."""
    shared.print_measured(api.evaluate, dict(locals()))
