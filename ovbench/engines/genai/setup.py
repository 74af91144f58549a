"""A variant on its way to serving a load: its requests, the size of its cache, and what really ran."""

import contextlib
import json
import math
import re
import statistics
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from ovbench.engines.base import Job
from ovbench.engines.commands import Command, Script
from ovbench.engines.genai.requests import requests_for
from ovbench.engines.looping import PYTHON, Remote, Values, engine_command, remote_session
from ovbench.engines.openvino.setup import CONFIG_FILE, RUNTIME_BYTES, VariantSetup
from ovbench.errors import InputError, OvbenchError
from ovbench.models.attention import rope_switch
from ovbench.models.sizes import activation_bytes
from ovbench.results.schema import Executed, Phase
from ovbench.results.slo import USUAL_SLO, Slo
from ovbench.sources.chats import Chat
from ovbench.sources.documents import split_column
from ovbench.sources.prompts import Prompts
from ovbench.system.console import counted, format_bytes
from ovbench.system.files import write_atomically
from ovbench.system.machine import available_memory
from ovbench.system.scratch import scratch_folder

_FIGURES = ("tokens_per_s", "ttft_ms", "tpot_ms")
_REQUESTS_FILE = "requests.json"
_BLOCK_TOKENS = 32  # Of GenAI's cache on the CPU.
_USUAL_BATCHED_TOKENS = 256
_SPARE_CACHE = 1.5  # Over the average request's, where their lengths differ.
_PAGED_BYTES = {"f32": 4, "u8": 1.25, "u4": 1.5}  # GenAI gives 4-bit values a byte each, and more scales.
_FEWEST_ARRIVALS, _MOST_WARM_ARRIVALS = 4, 64
_PROPERTY = re.compile(r"^  ([A-Z_]+): (.*)$", re.MULTILINE)


class ServingSetup(VariantSetup):
    """`users` is the load that it is opened for. A search for the capacity changes it."""

    def __init__(
        self, job: Job, int8_form: str | None, prompts: Prompts | None, chat: Chat, requests: int | None
    ) -> None:
        super().__init__(job, int8_form)
        self._prompts, self._chat, self.requests = prompts, chat, requests
        self._whole_prompt = 0  # The longest, where none may be split.
        self.users = job.case.users if isinstance(job.case.users, int) else None if job.case.rate else 1

    def _plan(self) -> None:
        case = self._case
        floats = str(case.inference_precision)
        if case.kv_dtype in ("f32", "bf16") and case.kv_dtype != floats:
            raise InputError(
                f"GenAI has no {case.kv_dtype} cache beside {floats}. Use --kv-dtype {floats} or u8."
            )
        self._graph = self._graph_set.graph("stateful")
        self._weight_files = [self._graph.bin]
        self.findings.weight_bytes = self._graph.bin.stat().st_size
        self.findings.executed = Executed(
            kernel_path=self._graph_set.kernel_path,
            int8_form=self._graph_set.int8_form,
            engine_version=metadata.version("openvino-genai"),
        )
        lengths = [(case.context or 0) + (case.new_tokens or 0)]
        self._new_tokens: float = case.new_tokens or 0
        if self._prompts:
            trusted = self.job.workspace.trust_remote_code
            asks, notes = requests_for(self._variant, self._prompts, case.new_tokens, self._chat, trusted)
            self._asks = asks
            self.findings.notes += notes
            lengths = [len(ask.prompt) + ask.new_tokens for ask in asks]
            self._new_tokens = statistics.fmean(ask.new_tokens for ask in asks)
        if max(lengths) > (rope_switch(self._variant.config) or math.inf):
            self._take_whole_prompts(max(lengths))
        self._blocks_each = [math.ceil(length / _BLOCK_TOKENS) for length in lengths]
        if reason := self.misfit():
            raise InputError(f"{reason} Free some, or use a smaller load, --kv-dtype u8 or --cache-size.")

    def _take_whole_prompts(self, longest: int) -> None:
        """With long rope, each of a prompt's tokens depends on the length of all of it."""
        if self._case.prefix_caching or (self._case.batched_tokens or longest) < longest:
            raise InputError(
                f"Its long rope needs each prompt in one pass, of up to {longest:,} tokens. "
                "Leave out --prefix-caching and --batched-tokens."
            )
        self._whole_prompt = longest
        self._note("Each prompt ran in one pass, as its long rope needs.")

    def misfit(self) -> str | None:
        needed, available = self.memory_needed(), available_memory()
        if needed <= available:
            return None
        return (
            f"Its weights and a cache for {counted(self.users, 'user') if self.users else 'this rate'} need "
            f"{format_bytes(needed)}, and {format_bytes(available)} of memory is available."
        )

    def memory_needed(self) -> int:
        activations = activation_bytes(self._variant.config, self._batched_tokens, self._in_flight)
        cache = int(self._cache_blocks * self._block_bytes)
        return RUNTIME_BYTES + (self.findings.weight_bytes or 0) + cache + activations

    @contextlib.contextmanager
    def open(self, phase: Phase | None = None) -> Iterator[Remote]:
        self._preload()
        with scratch_folder() as private:  # Results are passed on, so the user's tokens stay out of them.
            requests: Values = {}
            if self._prompts:
                write_atomically(private / _REQUESTS_FILE, json.dumps({"requests": self._asks}))
                requests = {"--prompts": str(private / _REQUESTS_FILE)}
            command = self._command(1, requests)
            words = self.job.command(sys.executable, *command.arguments(self.job.folder))
            with remote_session("OpenVINO GenAI", words, self.job.folder) as session:
                yield session

    def script(self, requests: int) -> Script:
        """It names the file of prompts and its hash, and reads it again."""
        reading: Values = {}
        if self._prompts:
            path, column = split_column(self._prompts.reference)
            reading = {
                "--prompts-file": path,
                "--prompts-column": column,
                "--prompts-label": self._prompts.label,
                "--chat": self._chat,
                "--trust-remote-code": self.job.workspace.trust_remote_code,
            }
        return Script(PYTHON, [self._command(requests, reading)], [self._variant])

    def _command(self, requests: int, of_prompts: Values) -> Command:
        case, library = self._case, self._graph_set.library
        values: Values = {
            "--model": self._graph.xml,
            "--variant": self._variant.folder,
            "--config": CONFIG_FILE,
            "--extension": self.job.folder / library.name if library else None,
            "--vocabulary": self._variant.vocabulary or 2,
            **of_prompts,
            "--context": case.context,
            "--new-tokens": case.new_tokens,
            "--users": self.users,
            "--rate": str(case.rate) if case.rate else None,
            "--warm-up": min(self._in_flight // 2, _MOST_WARM_ARRIVALS) if case.rate else None,
            "--requests": requests,
            "--slo": case.slo,
            "--cache-blocks": self._cache_blocks,
            "--batched-tokens": self._batched_tokens,
            "--whole-prompts": bool(self._whole_prompt),
            "--prefix-caching": case.prefix_caching,
        }
        return engine_command("genai", "Prints the load's figures as JSON.", values, _FIGURES)

    def take_report(self, report: dict[str, Any]) -> None:
        properties = self.findings.executed.properties = dict(_PROPERTY.findall(report["log"]))
        if "INFERENCE_PRECISION_HINT" not in properties:
            raise OvbenchError(
                "GenAI did not say what it compiled. Install the version that ovbench requires."
            )
        types = dict.fromkeys(properties[f"{part}_CACHE_PRECISION"] for part in ("KEY", "VALUE"))
        self._take_properties(properties, kv_dtype="/".join(types))

    def _plugin_config(self) -> dict[str, str]:
        return super()._plugin_config() | {
            "PERFORMANCE_HINT": str(self._case.hint).upper(),
            "INFERENCE_PRECISION_HINT": str(self._case.inference_precision),
        }

    @property
    def _in_flight(self) -> int:
        """At a rate: twice as many as there would be if each took all the time that the SLO allows."""
        slo, usual = Slo.parse(self._case.slo or USUAL_SLO), Slo.parse(USUAL_SLO)
        first, later = (limit or default or 0 for limit, default in zip(slo, usual, strict=True))
        expected = math.ceil((self._case.rate or 0) * (first + later * self._new_tokens) / 1000)
        return self.users or min(2 * max(expected, _FEWEST_ARRIVALS), self._batched_tokens)

    @property
    def _batched_tokens(self) -> int:
        return self._case.batched_tokens or max(
            _USUAL_BATCHED_TOKENS, 2 * (self.users or 0), self._whole_prompt
        )

    @property
    def _block_bytes(self) -> float:
        return _BLOCK_TOKENS * self._cached_values * _PAGED_BYTES.get(str(self._case.kv_dtype), 2)

    @property
    def _cache_blocks(self) -> int:
        if self._case.cache_size:
            return max(1, int(self._case.cache_size * 1e9 / self._block_bytes))
        longest, usual = max(self._blocks_each), statistics.fmean(self._blocks_each)
        return math.ceil(min(self._in_flight * longest, longest + _SPARE_CACHE * self._in_flight * usual))
