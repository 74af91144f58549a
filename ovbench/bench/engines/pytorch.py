"""The reference: the uncompressed checkpoint in PyTorch."""

import functools
import json
import sys
from pathlib import Path

from ovbench.bench.engines.runner import ProgramFailed, Skipped
from ovbench.bench.scripts import Argument, Command, Program, write_script
from ovbench.child import call_in_child, describe_exit, run_command
from ovbench.results.schema import Round
from ovbench.results.store import Record
from ovbench.sources.source import Source

_PYTHON = Program("python3", "PYTHON", Path(sys.executable), "Install Python and ovbench.")


class TorchRunner:
    def __init__(self, record: Record, source: Source | str, seconds: int, trust_remote_code: bool) -> None:
        """`source` is the reason when there is no checkpoint to run."""
        self.record = record
        self._source = source
        self._seconds = seconds
        self._trust_remote_code = trust_remote_code
        self._folder = record.path.parent

    def prepare(self) -> None:
        if isinstance(self._source, str):
            raise Skipped(self._source)
        if self.record.result.case.device == "cuda" and not _cuda_is_available():
            raise Skipped(
                "PyTorch finds no CUDA device. Run this on a machine with an NVIDIA GPU, or use --device cpu."
            )
        self._command = self._make_command(self._source)
        write_script(self.record, _PYTHON, [self._command], self._folder, None)

    def measure(self) -> Round:
        finished = run_command([sys.executable, *self._command.arguments(self._folder)], self._folder)
        lines = finished.output.strip().splitlines()
        report = next((json.loads(line) for line in lines if line.startswith('{"phases"')), None)
        if report is None:
            cause = f": {lines[-1][:300]}" if lines and finished.exit_code > 0 else "."
            raise ProgramFailed(f"PyTorch {describe_exit(finished.exit_code)}{cause}", finished.output)
        result = self.record.result
        result.subject.weight_bytes = report["properties"].pop("weight_bytes")
        result.executed.properties = report["properties"]
        result.executed.int8_share = 0.0
        return Round(phases=report["phases"], peak_rss_mb=finished.peak_rss_mb, log=finished.output)

    def _make_command(self, source: Source) -> Command:
        case = self.record.result.case
        values: dict[str, Argument | int | None] = {
            "--model": source.reference if source.revision else source.folder,
            "--revision": source.revision,
            "--device": case.device,
            "--dtype": case.inference_precision,
            "--workload": case.workload,
            "--batch": case.batch,
            "--context": case.context,
            "--new-tokens": case.new_tokens,
            "--threads": case.threads,
            "--seconds": self._seconds,
        }
        flags = [
            [flag, str(value) if isinstance(value, int) else value]
            for flag, value in values.items()
            if value is not None
        ]
        trust = [["--trust-remote-code"]] if self._trust_remote_code else []
        return Command(
            "Prints each phase's latencies as JSON.",
            [["-m", "ovbench.bench.engines.torch_loop"], *flags, *trust],
        )


@functools.cache
def _cuda_is_available() -> bool:
    return call_in_child(_ask_torch_for_cuda)


def _ask_torch_for_cuda() -> bool:
    import torch

    return torch.cuda.is_available()
