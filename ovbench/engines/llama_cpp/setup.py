"""A GGUF file on its way to being timed, at llama.cpp's best settings."""

import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

from ovbench.compression.to_gguf.types import WITHOUT_IMATRIX
from ovbench.engines.base import Job, Setup
from ovbench.engines.commands import Command, Script
from ovbench.engines.llama_cpp.attention import is_flash_faster
from ovbench.engines.llama_cpp.bench_script import bench_commands
from ovbench.engines.looping import PYTHON, Remote, Values, loop_command, remote_session
from ovbench.errors import Skipped
from ovbench.models.sizes import Sizes, cache_bytes, memory_to_run
from ovbench.results.schema import Note, Phase
from ovbench.runtime.llama.gguf_file import GgufFile
from ovbench.system.console import format_bytes, say
from ovbench.system.files import hash_json, preload
from ovbench.system.machine import available_memory

Comparisons = dict[Hashable, dict[str, float]]  # Flash attention's speed-ups, by the work.

_RUNTIME_BYTES, _BYTES_A_LOGIT = 300_000_000, 4 * 512
_WORTH_A_NOTE = 0.05


def notes_on(file: GgufFile) -> list[Note]:
    types = file.contents.linear_types
    notes = [Note(text=text) for text in file.record.notes] if file.record else []
    if file.record and not file.record.source.synthetic and file.contents.type not in WITHOUT_IMATRIX:
        text = file.record.calibration
        notes.append(
            Note(text=f"Its importance matrix is from {text.name}.", kind="method")
            if text
            else Note(text="It was quantized without an importance matrix.")
        )
    if not file.contents.type.startswith(next(iter(types))):
        mix = ", ".join(f"{share:.0%} {name}" for name, share in types.items())
        mixed = f"Its linear weights are {mix}: llama.cpp takes another type where a row does not suit."
        notes.append(Note(text=mixed, kind="method"))
    return notes


class LlamaSetup(Setup):
    def __init__(self, job: Job, file: GgufFile, comparisons: Comparisons) -> None:
        super().__init__(job)
        self._file, self._comparisons = file, comparisons
        sizes = Sizes.of(file.contents.config)
        self._cached_values = sizes.cached_values if sizes else 0

    def prepare(self) -> Script:
        case, contents, executed = self.job.case, self._file.contents, self.findings.executed
        needed = memory_to_run(contents.weight_bytes or 0, contents.config, case)
        if needed > (available := available_memory()):
            raise Skipped(
                f"Its weights and cache need about {format_bytes(needed)}, and {format_bytes(available)} "
                "of memory is available. Free some, or use a smaller type, --batch or --context."
            )
        self.job.folder.mkdir(parents=True, exist_ok=True)
        self.findings.notes += notes_on(self._file)
        self.findings.correct(attention=case.attention or self._choose_attention())
        executed.weight_types, executed.int8_share = list(contents.linear_types), contents.int8_share
        if self._cached_values and case.batch and case.context and case.new_tokens:
            midway = case.batch * (case.context + case.new_tokens // 2)
            cache = cache_bytes(self._cached_values, midway, case.kv_dtype)
            executed.bytes_per_pass = contents.bytes_a_token + cache
        program, commands = bench_commands(self.findings.case, self._file, self.job.folder)
        return Script(program, commands, gguf=self._file, otherwise=Script(PYTHON, [self._command()]))

    def memory_needed(self) -> int:
        """Repacking copies the weights, and a piece of the prompt has room for all its logits."""
        contents = self._file.contents
        buffers = _RUNTIME_BYTES + _BYTES_A_LOGIT * contents.config.get("vocab_size", 0)
        return buffers + memory_to_run(contents.weight_bytes or 0, contents.config, self.job.case)

    def open(self, phase: Phase | None = None) -> AbstractContextManager[Remote]:
        return self._start(self._command({"--rewind": phase == "decode"}))

    def take_report(self, report: dict[str, Any]) -> None:
        case, executed = self.findings.case, self.findings.executed
        executed.engine_version, executed.engine_isa = report["build"]["version"], report["build"]["isa"]
        executed.properties["repacked"] = report["repacked"]
        self.findings.note(
            f"{executed.engine_version} ran with {case.attention} attention and a cache in {case.kv_dtype}.",
            "method",
        )

    def _choose_attention(self) -> str:
        case = self.job.case
        if str(case.kv_dtype).startswith("q"):
            return "flash"  # Only that reads quantized values.
        work = (case.without_variant(), hash_json(self._file.contents.config))
        if work not in self._comparisons:
            say(f"Trying llama.cpp with and without flash attention for {case.workload} ...")
            with self._start(self._command({"--flash-attention": "compare"})) as session:
                self._comparisons[work] = session.worker.call("report")
        found = self._comparisons[work]
        speedups = found if case.workload == "generate" else {"step": found["decode"]}
        self.findings.executed.properties["flash_attention_speedups"] = speedups
        is_flash = is_flash_faster(speedups)
        for phase, speedup in speedups.items():
            if (forgone := 1 / speedup if is_flash else speedup) > 1 + _WORTH_A_NOTE:
                self.findings.note(
                    f"--flash-attention {'off' if is_flash else 'on'} would make {phase} about "
                    f"{forgone - 1:.0%} faster, but costs the other phase more."
                )
        return "flash" if is_flash else "plain"

    def _start(self, command: Command) -> AbstractContextManager[Remote]:
        for part in self._file.parts:
            preload(part)
        words = self.job.command(sys.executable, *command.arguments(self.job.folder))
        return remote_session("llama.cpp", words, self.job.folder)

    def _command(self, more: Values | None = None) -> Command:
        case = self.findings.case
        values: Values = {
            "--model": self._file.path,
            "--threads": case.threads,
            "--cache-type": case.kv_dtype,
            "--flash-attention": "on" if case.attention == "flash" else "off",
            **(more or {}),
        }
        return loop_command("llama_cpp", case, self.job.seconds, values)
