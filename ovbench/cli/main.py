"""The `ovbench` command. Commands import what they need when called, so that --help is instant."""

import gc
import io
import os
import sys
from typing import Annotated

import typer

from ovbench.cli import (
    compare,
    compress,
    doctor,
    evaluate,
    export,
    inspect,
    listing,
    profile,
    recommend,
    report,
    run,
    serve,
    shapes,
    sweep,
)
from ovbench.cli.declared import Command, Deciding, Scoring, Timing
from ovbench.system.console import say

app = typer.Typer(
    help="What quantization and sparsity buy an LLM on this CPU, and what they cost in quality.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("compress", cls=compress.SETTINGS)(compress.command)
app.command("run", cls=Timing)(run.command)
app.command("eval", cls=Scoring)(evaluate.command)
app.command("recommend", cls=Deciding)(recommend.command)
app.command("sweep", cls=sweep.SETTINGS)(sweep.command)
app.command("report", cls=Command)(report.command)
app.command("compare", cls=compare.SETTINGS)(compare.command)
app.command("profile", cls=profile.SETTINGS)(profile.command)
app.command("inspect", cls=inspect.SETTINGS)(inspect.command)
app.command("shapes", cls=Command)(shapes.command)
app.command("export", cls=export.SETTINGS)(export.command)
app.command("serve", context_settings=serve.SETTINGS)(serve.command)
app.command("list")(listing.command)
app.command("doctor")(doctor.command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"ovbench {metadata.version('ovbench')}")
        raise typer.Exit


@app.callback()
def _global_options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    from ovbench.system.scratch import remove_dead_scratch
    from ovbench.system.support import require_supported_system

    if {"-h", "--help"} & set(sys.argv):
        return
    if context.invoked_subcommand not in ("report", "list"):
        require_supported_system()
    remove_dead_scratch()


def main() -> None:
    gc.set_threshold(100_000)  # Thousands of results are millions of objects, without cycles.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name must not crash a terminal without UTF-8.
    try:
        app(prog_name="ovbench")
    except BrokenPipeError:
        os._exit(0)
    except Exception as error:
        from ovbench.system.errors import explain

        explained = explain(error)
        say(f"error: {explained}")
        sys.exit(explained.exit_code)
