"""Runs one of ovbench's own timing loops in a child process, as its script does."""

import contextlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovbench.bench.engines.runner import ProgramFailed
from ovbench.bench.scripts import Argument, Command, Program
from ovbench.child import describe_exit, run_command
from ovbench.errors import Skipped
from ovbench.results.schema import Case, Round
from ovbench.results.store import INPUTS_SUFFIX, Record

PYTHON = Program("python3", "PYTHON", Path(sys.executable), "Install Python and ovbench.")

Values = Mapping[str, Argument | int | None]  # True is a flag alone; False and None leave it out.


def loop_command(module: str, case: Case, seconds: int, values: Values) -> Command:
    shared: Values = {
        "--workload": case.workload,
        "--batch": case.batch,
        "--context": case.context,
        "--new-tokens": case.new_tokens,
        "--seconds": seconds,
    }
    flags: list[list[Argument]] = [
        [flag] if value is True else [flag, str(value) if isinstance(value, int) else value]
        for flag, value in {**shared, **values}.items()
        if value is not None and value is not False
    ]
    return Command(
        "Prints each phase's latencies as JSON.", [["-m", f"ovbench.bench.engines.{module}"], *flags]
    )


def run_loop(command: Command, record: Record, name: str) -> dict[str, Any]:
    """What the loop reported, with its log and peak memory."""
    folder = record.path.with_suffix(INPUTS_SUFFIX)
    finished = run_command([*record.pinning_command, sys.executable, *command.arguments(folder)], folder)
    lines = finished.output.strip().splitlines()
    report: dict[str, Any] = {}
    for line in lines:
        with contextlib.suppress(json.JSONDecodeError):
            report = json.loads(line) if line.startswith('{"') else report
    if report.get("skipped"):
        raise Skipped(report["error"])
    if "error" in report:
        raise ProgramFailed(report["error"], finished.output)
    if not report:
        cause = f": {lines[-1][:300]}" if lines and finished.exit_code > 0 else "."
        raise ProgramFailed(f"{name} {describe_exit(finished.exit_code)}{cause}", finished.output)
    return report | {"log": finished.output, "peak_rss_mb": finished.peak_rss_mb}


def as_round(report: Mapping[str, Any]) -> Round:
    return Round.model_validate({key: value for key, value in report.items() if key in Round.model_fields})
