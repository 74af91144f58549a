"""The reference: the uncompressed model in PyTorch, by the fastest method that works."""

import json
from collections.abc import Sequence
from typing import get_args

from ovbench.bench.engines.loop_process import PYTHON, as_round, loop_command, run_loop
from ovbench.bench.scripts import Command, write_script
from ovbench.console import say
from ovbench.errors import Skipped
from ovbench.files import write_atomically
from ovbench.options import RunOptions, TorchMode
from ovbench.results.schema import Gpu, Round
from ovbench.results.store import INPUTS_SUFFIX, Record
from ovbench.sources.source import Source

_ATTENTIONS = {"cpu": ("sdpa", "eager"), "cuda": ("sdpa", "flash_attention_2", "eager")}
_CONFIG_FILE = "model_config.json"


class TorchRunner:
    def __init__(self, record: Record, source: Source, options: RunOptions) -> None:
        self.record = record
        self._source = source
        self._options = options
        self._folder = record.path.with_suffix(INPUTS_SUFFIX)

    def prepare(self) -> None:
        write_atomically(self._folder / _CONFIG_FILE, json.dumps(self._source.config, indent=1))
        attention, mode = self._choose_method()
        self.record.correct(attention=attention, torch_mode=mode)
        self._timed = self._command([attention], [mode])
        write_script(self.record, PYTHON, [self._timed], self._folder, [])
        case, machine = self.record.result.case, self.record.result.machine
        if case.device == "cpu" and not machine.computes_in(str(case.inference_precision)):
            self.record.note(
                f"This CPU has no {case.inference_precision} arithmetic, so PyTorch emulates it."
            )

    def measure(self) -> Round:
        report, result = run_loop(self._timed, self.record, "PyTorch"), self.record.result
        result.subject.weight_bytes = report["weight_bytes"]
        result.executed.bytes_per_pass = report["bytes_per_pass"]
        result.executed.int8_share = 0.0
        result.executed.properties["cuda_graphs"] = report["cuda_graphs"]
        if "gpu" in report:
            result.gpu = Gpu.model_validate(report["gpu"])
            if result.gpu.other_processes:
                self.record.note(
                    "Other processes were using the GPU. Stop them, or set CUDA_VISIBLE_DEVICES."
                )
        graphs = " as CUDA graphs" if report["cuda_graphs"] else ""
        self.record.note(
            f"PyTorch ran {result.case.attention} attention in {result.case.torch_mode} mode{graphs}."
        )
        return as_round(report)

    def _choose_method(self) -> list[str]:
        case = self.record.result.case
        attentions = [case.attention] if case.attention else _ATTENTIONS[case.device]
        modes = [case.torch_mode] if case.torch_mode else get_args(TorchMode)
        if not case.torch_mode:
            say(
                f"Finding PyTorch's fastest method for {case.workload} (--torch-mode skips the compiling) ..."
            )
        trials = run_loop(self._command(attentions, modes, trying=True), self.record, "PyTorch")["trials"]
        self.record.result.executed.properties["trials"] = trials
        working = [method for method, outcome in trials.items() if isinstance(outcome, float)]
        if not working:
            causes = "; ".join(f"{method}: {outcome}" for method, outcome in trials.items())
            raise Skipped(
                f"PyTorch cannot run it that way ({causes}). Leave out --attention and --torch-mode."
            )
        if "compiled" in modes and not any(method.endswith("/compiled") for method in working):
            self.record.note(f"torch.compile did not work: {trials[f'{attentions[0]}/compiled']}")
        return min(working, key=trials.get).split("/")

    def _command(self, attentions: Sequence[str], modes: Sequence[str], *, trying: bool = False) -> Command:
        case, source = self.record.result.case, self._source
        return loop_command(
            "torch_loop",
            case,
            self._options.seconds,
            {
                "--config": _CONFIG_FILE,
                "--model": source.reference if source.revision else source.folder,
                "--revision": source.revision,
                "--synthetic": source.synthetic,
                "--device": case.device,
                "--dtype": case.inference_precision,
                "--attention": ",".join(attentions),
                "--mode": ",".join(modes),
                "--threads": case.threads,
                "--try-methods": trying,
                "--trust-remote-code": self._options.trust_remote_code,
            },
        )
