"""Finds PyTorch's fastest method that works, and times the source with it."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, get_args

from ovbench.artifacts.artifact import Checkpoint
from ovbench.engines.base import Setup
from ovbench.engines.commands import PYTHON, Command, Script, Values, engine_command
from ovbench.engines.sessions import Remote
from ovbench.models.attention import caps_attention
from ovbench.models.sizes import Sizes, Widths, memory_to_run
from ovbench.system.console import say
from ovbench.system.errors import Skipped
from ovbench.system.files import write_atomically
from ovbench.system.machine import this_machine

TorchMode = Literal["dynamic", "static", "compiled"]
_ATTENTIONS = {"cpu": ("sdpa", "eager"), "cuda": ("sdpa", "flash_attention_2", "eager")}
_CONFIG_FILE = "model_config.json"
_LIBRARY_BYTES = 1_000_000_000


class TorchSetup(Setup[Checkpoint]):
    def prepare(self) -> None:
        case, precision = self.job.case, str(self.job.case.inference_precision)
        self._require_memory(self.memory_needed() - _LIBRARY_BYTES)
        write_atomically(self.job.folder / _CONFIG_FILE, json.dumps(self.job.artifact.config, indent=1))
        attention, mode = self._choose_method()
        self.findings.correct(attention=attention, torch_mode=mode, kv_dtype=precision)
        self._timed = self._command([attention], [mode])
        if case.device == "cpu" and not this_machine().computes_in(precision):
            self.findings.note(f"This CPU has no {precision} arithmetic, so PyTorch emulates it.")

    def script(self) -> Script:
        return Script(PYTHON, [self._timed])

    def memory_needed(self) -> int:
        case, sizes = self.findings.case, Sizes.of(self.job.artifact.config)
        width = 4 if case.inference_precision == "f32" else 2
        if not sizes or case.device != "cpu":
            return _LIBRARY_BYTES
        return _LIBRARY_BYTES + memory_to_run(
            sizes.variant_bytes(Widths(width, width)), self.job.artifact.config, case
        )

    def open(self) -> AbstractContextManager[Remote]:
        return self._start("PyTorch", self._timed)

    def take_report(self, report: dict[str, Any]) -> None:
        found = self.findings
        found.weight_bytes, found.gpu = report["weight_bytes"], report.get("gpu")
        found.executed.bytes_per_pass, found.executed.int8_share = report["bytes_per_pass"], 0.0
        found.executed.properties["cuda_graphs"] = report["cuda_graphs"]
        if found.gpu and found.gpu.other_processes:
            found.note("Other processes were using the GPU. Stop them, or set CUDA_VISIBLE_DEVICES.")
        graphs = " as CUDA graphs" if report["cuda_graphs"] else ", in several pieces" * report["in_pieces"]
        ran = found.case.runtime
        found.note(f"PyTorch ran {ran.attention} attention in {ran.torch_mode} mode{graphs}.", "method")

    def _choose_method(self) -> list[str]:
        case = self.job.case
        usual = ("eager",) if caps_attention(self.job.artifact.config) else _ATTENTIONS[case.device]
        attentions = [case.runtime.attention] if case.runtime.attention else usual
        modes = [case.runtime.torch_mode] if case.runtime.torch_mode else get_args(TorchMode)
        if not case.runtime.torch_mode:
            say(f"Finding PyTorch's fastest method for {case.workload} (--torch-mode skips compiling) ...")
        with self._start("PyTorch", self._command(attentions, modes, search=True)) as session:
            trials = self.findings.executed.properties["trials"] = session.worker.call("report")
        working = [method for method, outcome in trials.items() if isinstance(outcome, float)]
        if not working:
            causes = "; ".join(f"{method}: {outcome}" for method, outcome in trials.items())
            raise Skipped(
                f"PyTorch cannot run it that way ({causes}). Leave out --attention and --torch-mode."
            )
        if "compiled" in modes and not any(method.endswith("/compiled") for method in working):
            self.findings.note(f"torch.compile did not work: {trials[f'{attentions[0]}/compiled']}")
        return min(working, key=trials.get).split("/")

    def _command(self, attentions: Sequence[str], modes: Sequence[str], *, search: bool = False) -> Command:
        case, source = self.job.case, self.job.artifact.source
        assert source
        location, revision = source.for_transformers()
        values: Values = {
            "--config": _CONFIG_FILE,
            "--model": location,
            "--revision": revision,
            "--synthetic": source.synthetic,
            "--device": case.device,
            "--dtype": case.inference_precision,
            "--attention": ",".join(attentions),
            "--mode": ",".join(modes),
            "--threads": case.threads,
            "--try-methods": search,
            "--trust-remote-code": self.job.workspace.trust_remote_code,
        }
        return engine_command("torch", case, self.job.seconds, values)
