"""A GGUF file on its way to being timed, at llama.cpp's best settings."""

import contextlib
import math
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ovbench.artifacts.artifact import Gguf
from ovbench.artifacts.llama.gguf_file import WITHOUT_IMATRIX, GgufFile
from ovbench.engines.base import Job, Setup
from ovbench.engines.commands import PYTHON, Command, Script, Values, engine_command
from ovbench.engines.llama_cpp.attention import is_flash_faster
from ovbench.engines.llama_cpp.bench_script import bench_commands
from ovbench.engines.llama_cpp.context import MOST_SEQUENCES
from ovbench.engines.sessions import Remote
from ovbench.models.sizes import Sizes, activation_bytes, cache_bytes, memory_to_run, state_bytes
from ovbench.results.schema import AUTO_USERS, Kind, Note
from ovbench.system.console import status
from ovbench.system.files import hash_json

Comparisons = dict[Hashable, dict[str, float]]  # Flash attention's speed-ups, by the work.

_RUNTIME_BYTES, _BYTES_A_LOGIT = 300_000_000, 4 * 512
_WORTH_A_NOTE = 0.05
_TRIAL_SLOTS = 4
_SPARE_SLOTS = 1.5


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


class LlamaSetup(Setup[Gguf]):
    def __init__(self, job: Job[Gguf], file: GgufFile, comparisons: Comparisons) -> None:
        super().__init__(job)
        self._file, self._comparisons = file, comparisons
        sizes = Sizes.of(file.contents.config)
        self._cached_values = sizes.cached_values if sizes else 0
        self._state_bytes = state_bytes(file.contents.config)

    def prepare(self) -> None:
        case, contents, executed = self.job.case, self._file.contents, self.findings.executed
        self._require_memory(self._model_bytes())
        self.job.folder.mkdir(parents=True, exist_ok=True)
        self.findings.notes += notes_on(self._file)
        self.findings.correct(attention=case.runtime.attention or self._choose_attention())
        executed.weight_types, executed.int8_share = list(contents.linear_types), contents.int8_share
        if self._cached_values and case.batch and case.context and case.new_tokens:
            midway = case.batch * (case.context + case.new_tokens // 2)
            cache = cache_bytes(self._cached_values, midway, case.kv_dtype)
            executed.bytes_per_pass = contents.bytes_a_token + cache + 2 * case.batch * self._state_bytes

    def script(self) -> Script:
        program, commands = bench_commands(self.findings.case, self._file, self.job.folder)
        alone = Script(PYTHON, [self._command({})])
        return Script(program, commands, gguf=self._file, otherwise=alone)

    def memory_needed(self) -> int:
        """Repacking copies the weights, and a piece of the prompt has room for all its logits."""
        return _RUNTIME_BYTES + _BYTES_A_LOGIT * (self.job.artifact.vocabulary or 0) + self._model_bytes()

    def open(self) -> AbstractContextManager[Remote]:
        return self._run({})

    def take_report(self, report: dict[str, Any]) -> None:
        case, executed = self.findings.case, self.findings.executed
        executed.engine_version, executed.engine_isa = report["build"]["version"], report["build"]["isa"]
        executed.properties["repacked"] = report["repacked"]
        self.findings.note(
            f"{executed.engine_version} ran with {case.runtime.attention} attention "
            f"and a cache in {case.kv_dtype}.",
            "method",
        )

    def _model_bytes(self) -> int:
        return memory_to_run(self._file.contents.weight_bytes or 0, self._file.contents.config, self.job.case)

    def _trial_flags(self) -> Values:
        """For the work on which flash attention is tried."""
        return {}

    def _choose_attention(self) -> str:
        case = self.job.case
        if str(case.kv_dtype).startswith("q"):
            return "flash"  # Only that reads quantized values.
        work = (case.without_variant(), hash_json(self._file.contents.config))
        if work not in self._comparisons:
            status(f"Trying llama.cpp with and without flash attention for {case.workload} ...")
            with self._run({**self._trial_flags(), "--flash-attention": "compare"}) as session:
                self._comparisons[work] = session.worker.call("report")
        found = self._comparisons[work]
        speedups = {"step": found["decode"]} if case.kind is Kind.STEP else found
        self.findings.executed.properties["flash_attention_speedups"] = speedups
        is_flash = is_flash_faster(speedups)
        for phase, speedup in speedups.items():
            if (forgone := 1 / speedup if is_flash else speedup) > 1 + _WORTH_A_NOTE:
                self.findings.note(
                    f"--flash-attention {'off' if is_flash else 'on'} would make {phase} about "
                    f"{forgone - 1:.0%} faster, but costs the other phase more."
                )
        return "flash" if is_flash else "plain"

    def _run(self, more: Values) -> AbstractContextManager[Remote]:
        self.job.preload(self._file.parts)
        return self._start("llama.cpp", self._command(more))

    def _command(self, more: Values) -> Command:
        case = self.findings.case
        values: Values = {
            "--model": self._file.path,
            "--threads": case.threads,
            "--cache-type": case.kv_dtype,
            "--flash-attention": "on" if case.runtime.attention == "flash" else "off",
            **more,
        }
        return engine_command("llama_cpp", case, self.job.seconds, values)


class LlamaServingSetup(LlamaSetup):
    def prepare(self) -> None:
        self._plan_load()
        super().prepare()

    def script(self) -> Script:
        command = self._command({**self.load.script_flags(), **self._slot_flags()})
        return Script(PYTHON, [command], gguf=self._file)

    @contextlib.contextmanager
    def open(self) -> Iterator[Remote]:
        with (
            self.load.session_flags() as flags,
            self._run({**flags, **self._slot_flags(), **self.load.next_round()}) as session,
        ):
            yield session

    @property
    def _slot_bytes(self) -> int:
        return self._state_bytes + cache_bytes(
            self._cached_values, max(self.load.lengths), self.job.case.kv_dtype
        )

    @property
    def _slots(self) -> int:
        """Further requests wait for one."""
        gigabytes = self.job.case.work.cache_size
        fitting = (
            int(gigabytes * 1e9 / self._slot_bytes) if gigabytes and self._slot_bytes else MOST_SEQUENCES
        )
        # A chat that has ended keeps its slot until that is the oldest.
        spare = _SPARE_SLOTS if self.load.has_people and self.load.prefix_caching else 1
        return max(1, min(math.ceil(spare * self.load.in_flight), fitting, MOST_SEQUENCES))

    def _slot_flags(self) -> Values:
        return {"--slots": self._slots, "--slot-tokens": max(self.load.lengths)}

    def _model_bytes(self) -> int:
        contents = self._file.contents
        activations = activation_bytes(contents.config, self.load.batched_tokens, self._slots)
        return (contents.weight_bytes or 0) + self._slots * self._slot_bytes + activations

    def _trial_flags(self) -> Values:
        """A few average requests."""
        load, is_search = self.load, self.job.case.work.users == AUTO_USERS
        context, new_tokens = round(load.prompt_tokens), round(load.new_tokens)
        return {
            "--slots": _TRIAL_SLOTS if is_search else min(self._slots, _TRIAL_SLOTS),
            "--slot-tokens": context + new_tokens,
            "--context": context,
            "--new-tokens": new_tokens,
            "--vocabulary": self.job.artifact.vocabulary or 2,
            "--batched-tokens": load.batched_tokens,
        }
