from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option
from typer.core import TyperCommand

from ovbench import api
from ovbench.cli import shared
from ovbench.cli.shared import Several, several


class PassingOn(TyperCommand):
    """Keeps what follows `--` apart from the targets."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta["benchmark_app_args"] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


def command(
    invocation: Context,
    targets: shared.Targets,
    recipe: shared.Recipes = None,
    engine: Annotated[
        Several,
        several(
            "benchmark_app, openvino (a generation loop) or torch (the reference).  [default: benchmark_app]",
            "ENGINE",
        ),
    ] = None,
    workload: Annotated[Several, several("step or generate.  [default: both]", "WORKLOAD")] = None,
    kernel: shared.Kernels = None,
    device: shared.Devices = None,
    dtype: shared.Dtypes = None,
    attention: Annotated[
        Several, several("eager, sdpa or flash_attention_2, for torch.  [default: the fastest]", "NAME")
    ] = None,
    torch_mode: Annotated[
        Several, several("dynamic, static or compiled.  [default: the fastest that works]", "MODE")
    ] = None,
    context: Annotated[Several, several("Tokens in the prompt or cache.  [default: 512]", "N")] = None,
    new_tokens: Annotated[Several, several("Tokens to generate.  [default: 32]", "N")] = None,
    batch: Annotated[Several, several("Sequences at once.  [default: 1]", "N")] = None,
    kv_dtype: Annotated[
        Several, several("f32, f16, bf16, u8 or u4, for generate.  [default: f16]", "TYPE")
    ] = None,
    inference_precision: Annotated[
        str | None, Option(metavar="TYPE", help="f32, f16 or bf16.  [default: f32]")
    ] = None,
    int8_form: shared.Int8Form = None,
    threads: Annotated[
        Several, several("Pinned to as many CPUs.  [default: the cores of one NUMA node]", "N")
    ] = None,
    sockets: shared.Sockets = None,
    time_limit: shared.TimeLimit = None,
    rounds: shared.Rounds = 3,
    precision: shared.Precision = None,
    time_budget: Annotated[
        float, Option(metavar="SECONDS", help="When --precision stops adding rounds.")
    ] = 600,
    seconds: Annotated[int, Option(metavar="N", help="Least timed seconds of a case in each round.")] = 2,
    hint: Annotated[
        str | None, Option(metavar="MODE", help="latency or throughput.  [default: latency]")
    ] = None,
    streams: Annotated[Several, several("Requests that run side by side, for step.", "N")] = None,
    data_shape: Annotated[
        str | None,
        Option(metavar="TEMPLATE", help="Shapes for step: 'past_key_values.*.key[{batch},32,{past},128]'."),
    ] = None,
    load_config: Annotated[
        Path | None, Option(metavar="FILE", help="OpenVINO properties, as for benchmark_app.")
    ] = None,
    baseline: shared.Baseline = None,
    eval: Annotated[bool, Option("--eval", help="Add perplexity.")] = False,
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
    results: shared.Results = Path("results"),
    output_format: shared.Format = "table",
    out: shared.Models = Path("models"),
    calibration: shared.Calibration = None,
    set: shared.Overrides = None,
    synthetic: shared.Synthetic = False,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustRemoteCode = False,
) -> None:
    """Time variants, and write a script for each case.

    Flags after `--` go to benchmark_app.
    """
    flags = dict(locals())
    flags["benchmark_app_args"] = flags.pop("invocation").meta["benchmark_app_args"]
    shared.print_measured(api.run, flags)
