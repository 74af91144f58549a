"""The result file: one case, its raw samples, and what really ran."""

import statistics
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ovbench.system.errors import Cause
from ovbench.system.machine import Machine

SCHEMA_VERSION = 2
LLAMA_CPP = "llama.cpp"  # The engine.
REMOTE = "remote"  # The device of a server that ovbench only sends requests to.
AUTO_USERS, MOST_USERS = "auto", 4096

Status = Literal["ok", "failed", "skipped", "planned"]
NoteKind = Literal["caution", "method"]
_PHASE_ORDER = {"step": 0, "prefill": 1, "decode": 2}


def with_details(name: str, *details: str | None) -> str:
    return f"{name} ({', '.join(filter(None, details))})" if any(details) else name


def quantized(kv_dtype: str | None) -> str | None:
    return None if kv_dtype in (None, "f32", "f16", "bf16") else kv_dtype


class Kind(StrEnum):
    """What a session does. Engines offer these, and each workload is made of one."""

    STEP = "step"  # One pass, again and again.
    GENERATION = "generate"  # Prompts, and the tokens after them.
    LOAD = "serve"  # The requests of many users.


class _Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Nested(_Stored):
    """A new engine or workload may add keys of its own."""

    model_config = ConfigDict(frozen=True, extra="allow")


class EngineKeys(_Nested):
    hint: str | None = None
    streams: int | None = None
    data_shape: str | None = None
    load_config: str | None = None  # The user's settings, as JSON.
    extra_args: tuple[str, ...] = ()
    attention: str | None = None
    torch_mode: str | None = None
    draft: str | None = None  # off is what auto chose. A case that asked for none has None.
    draft_tokens: int | None = None


class WorkloadKeys(_Nested):
    users: int | Literal["auto"] | None = None
    rate: float | None = None
    prompts: str | None = None
    slo: str | None = None
    prefix_caching: bool | None = None
    cache_size: float | None = None
    batched_tokens: int | None = None
    think_time: float | None = None
    target_users: int | None = None


def on_kernel(variant: str, kernel: str) -> str:
    """How a row names its baseline."""
    return with_details(variant, None if kernel == "stock" else f"{kernel} kernel")


class Case(_Stored):
    """What was asked for, corrected to what the runtime reported. Two rows are paired only when all
    of this matches, apart from `variant` and `kernel`."""

    model_config = ConfigDict(frozen=True)

    model: str
    variant: str
    engine: str
    kernel: str = "stock"
    device: str = "cpu"
    workload: str | None = None  # None for a case that scores quality.
    batch: int | None = None
    context: int | None = None
    new_tokens: int | None = None
    kv_dtype: str | None = None
    inference_precision: str | None = None
    threads: int | None = None
    sockets: int | None = None
    runtime: EngineKeys = EngineKeys()
    work: WorkloadKeys = WorkloadKeys()

    @property
    def kind(self) -> Kind | None:
        if self.work.users or self.work.rate:
            return Kind.LOAD
        return (Kind.GENERATION if self.new_tokens else Kind.STEP) if self.workload else None

    @property
    def short_name(self) -> str:
        cache = self.quantized_cache and f"{self.kv_dtype} cache"
        return with_details(
            self.variant,
            None if self.kernel == "stock" else self.kernel,
            cache,
            self.runtime.draft and f"draft {self.runtime.draft}",
        )

    @property
    def quantized_cache(self) -> str | None:
        """A cache of floats changes no score. One of integers does."""
        return quantized(self.kv_dtype)

    def without_variant(self) -> "Case":
        return self.without_draft().updated(variant="", kernel="")

    def without_draft(self) -> "Case":
        return self.updated(draft=None, draft_tokens=None)

    def flat(self) -> dict[str, Any]:
        keys = dict(self)
        return dict(keys.pop("runtime")) | dict(keys.pop("work")) | keys

    def updated(self, **keys: Any) -> "Case":
        """With keys of the case itself, or of its engine."""
        return self._with("runtime", keys)

    def with_work(self, keys: Mapping[str, Any]) -> "Case":
        return self._with("work", keys)

    def _with(self, part: str, keys: Mapping[str, Any]) -> "Case":
        shared = {key: value for key, value in keys.items() if key in Case.model_fields}
        nested = {key: value for key, value in keys.items() if key not in shared}
        return self.model_copy(update={part: getattr(self, part).model_copy(update=nested)} | shared)


CASE_KEYS = tuple(Case(model="", variant="", engine="").flat())


class Subject(_Stored):
    """The weights that ran."""

    path: str
    fingerprint: str
    checksum: str | None = None  # Two builds of one fingerprint can differ, as training is not exact.
    source: str | None = (
        None  # A hash of the checkpoint behind real weights. It and `shape` tell models apart.
    )
    shape: str | None = None
    description: str | None = None  # A hash of its config, tokenizer, template and generation settings.
    imatrix: bool | None = None  # This and the next are of a GGUF file.
    has_tokenizer: bool | None = None
    recipe_changes: str | None = None  # From the built-in recipe of its name.
    synthetic: bool = False
    stand_in_for: str | None = None  # The architecture that a Llama-style card imitates.
    hybrid: bool = False
    weight_bytes: int | None = None
    weight_bits: float | None = None
    sparsity: float | None = None
    int8_activation_share: float | None = None

    @property
    def is_untouched(self) -> bool:
        return (self.weight_bits or 0) >= 16 and (self.sparsity or 0) < 0.1


class Samples(_Stored):
    """One phase in one round, which is one process."""

    latencies_ms: list[float] = Field(min_length=1)  # Of a repeated shape, benchmark_app prints the median.
    passes: int
    tokens_per_s: float
    joules_per_token: float | None = None
    tokens_per_pass: float | None = (
        None  # On real prompts. The latencies are then of tokens, and their mean counts.
    )
    cycles: list[int] = []  # In which it had a turn. The cases of a run that share a cycle are pairs.
    turns_ms: list[float] = []  # A pass's time in each of those.
    spent_s: float | None = None  # On this round of all the cases that it is compared with.


class ServedRequest(_Stored):
    """Its times count from when it was due."""

    time_slice: int  # The index of the one in which that was.
    prompt_tokens: int
    tokens: int
    ttft_ms: float | None = None
    total_ms: float | None = None
    is_short: bool = False  # It ended before it had the tokens that were asked for.
    preempted: bool = False
    failure: str | None = None

    @property
    def tpot_ms(self) -> float | None:
        if self.ttft_ms is None or self.total_ms is None or self.tokens < 2:
            return None
        return (self.total_ms - self.ttft_ms) / (self.tokens - 1)


class TimeSlice(_Stored):
    cycle: int  # The cases of a run that share one are pairs.
    seconds: float
    tokens: int  # Of any request, counted or not.


class Served(_Stored):
    """One load in one process, without its warm-up and its drain."""

    users: int | None
    has_pauses: bool = False
    time_slices: list[TimeSlice]
    requests: list[ServedRequest]
    unanswered: int = 0  # Further ones, which were in flight when it was left.
    cache_tokens: int | None = None
    tokens_per_pass: float | None = None
    backlog: int = 0  # How many more requests were in flight at its end than at its start.
    script: str | None = None


class Conditions(_Stored):
    """Shares of the CPUs' time."""

    other_load: float
    steal: float


class Gpu(_Stored):
    name: str
    memory_bytes: int | None = None
    driver: str | None = None
    cuda: str | None = None
    other_processes: list[str] = []


PEAKS = ("peak_rss_mb", "peak_gpu_allocated_mb", "peak_gpu_reserved_mb")


class Round(_Stored):
    phases: dict[str, Samples]
    served: Served | None = None
    peak_rss_mb: float | None = None
    peak_gpu_allocated_mb: float | None = None
    peak_gpu_reserved_mb: float | None = None
    load_ms: float | None = None
    compile_ms: float | None = None
    handover_ms: float | None = None
    bandwidth: float | None = None  # Bytes a second that the device's memory delivered just before or after.
    conditions: Conditions | None = None
    tokens: list[list[int]] | None = None  # What a loop generated.
    log: str = ""


class Executed(_Stored):
    properties: dict[str, Any] = {}
    linear_kernels: dict[str, float] = {}  # Share of the linear weights, by kernel.
    kernel_path: str | None = None  # The instruction set of ovbench's kernel.
    weight_types: list[str] = []  # As the kernels took them.
    int8_share: float | None = None
    int8_form: str | None = None
    bytes_per_pass: int | None = None  # The weights and cache that decoding must read.
    active_bytes: int | None = None  # Of a mixture's linear weights, those that one token reads.
    fused_attention: bool | None = None
    sparse_decompression: str | None = None
    draft_path: str | None = None
    engine_version: str | None = None  # This and the next are of a library that is compiled for its machine.
    engine_isa: list[str] | None = None


class Note(_Stored):
    """A caution bears on a decision, and a note of method only says how the case ran."""

    model_config = ConfigDict(frozen=True)

    text: str
    kind: NoteKind = "caution"


CUT_SHORT = Note(text="It was cut short by Ctrl-C, and has fewer samples than were asked for.")


class Findings(_Stored):
    """What an engine learns of a case, beside its samples."""

    case: Case  # Corrected to what the runtime did.
    executed: Executed = Executed()
    notes: list[Note] = []
    weight_bytes: int | None = None
    gpu: Gpu | None = None

    def note(self, text: str, kind: NoteKind = "caution") -> None:
        self.notes.append(Note(text=text, kind=kind))

    def correct(self, **keys: object) -> None:
        self.case = self.case.updated(**keys)


class TaskScore(_Stored):
    task: str
    metric: str
    value: float
    error: float | None = None
    higher_is_better: bool = True
    settings: str  # Scores are comparable only when this is equal.
    items: str = ""  # For each question 1 or 0, where the metric is the share that is right.
    reference: "TaskScore | None" = None  # The source's.
    allowed_drop: float | None = None


class AnswerCounts(_Stored):
    """Of greedy answers. The last three count the faults that the source's answer does not have."""

    answers: int
    same_answers: int
    faulty: int
    faulty_in_source: int
    looping_answers: int
    unended_answers: int
    broken_json_answers: int


class Quality(_Stored):
    perplexity: float
    window_losses: list[float]
    text: str
    text_sha256: str
    window: int
    reference_losses: list[float] = []  # This and the next two: against the source, for each window.
    window_divergences: list[float] = []
    window_agreements: list[float] = []
    allowed_increase: float | None = None
    allowed_kl: float | None = None
    kl_by_position: list[dict[str, int | float]] = []
    window_kinds: list[str] = []  # Of each one's text, where there are several.
    windows_start_with_bos: bool = False
    answer_tokens: list[int] = []  # Scored in each window, where those are chats.
    window_tokens: list[int] = []  # This and the next are of what was scored in each window.
    window_bytes: list[int] = []
    planned_windows: int | None = None  # Where it stopped early, after windows that are spread over these.
    reference_model: str | None = None  # Where that is not its own source.
    token_ratio: float | None = None  # Its tokens for each of that model's, where their tokenizers differ.

    @property
    def scored_tokens(self) -> list[int]:
        return self.window_tokens or self.answer_tokens or [self.window - 1] * len(self.window_losses)

    @property
    def protocol(self) -> tuple[object, ...]:
        """Perplexities are comparable only when this is equal."""
        return (*self.plan, len(self.window_losses))

    @property
    def plan(self) -> tuple[object, ...]:
        """Increases are comparable when this is equal."""
        planned = self.planned_windows or len(self.window_losses)
        return (self.text_sha256, self.window, planned, self.windows_start_with_bos, self.reference_model)


class Pinning(_Stored):
    cpus: tuple[int, ...]
    nodes: tuple[int, ...]
    shares_cores: bool
    command: list[str]


class Labels(_Stored):
    """Of a sweep."""

    case: str
    defaults: int = 1  # Which a sweep began with, and so goes on with. See `sweeping/migrations.py`.
    inputs: str | None = None  # A hash of the local files that the case read.
    details: str | None = None  # Likewise, of their templates, generation settings, roles and tools.
    project: str | None = None
    run: str | None = None


class Result(_Stored):
    schema_version: int = SCHEMA_VERSION
    key: str | None = None  # A hash of all that it depends on, by which a later command finds it.
    run: str  # Rounds with the same index in one run are pairs.
    created: str
    case: Case
    subject: Subject
    machine: Machine
    gpu: Gpu | None = None
    pinning: Pinning | None = None
    labels: Labels | None = None
    status: Status = "ok"
    reason: str | None = None
    cause: Cause | None = None  # Of a failure.
    baseline: str | None = None  # As --baseline named it.
    schedule: Literal["turns", "rounds"] = "rounds"
    cut_short: bool = False
    is_copy: bool = False  # Of an earlier run's score.
    rounds: list[Round] = []  # By turns, a later round may lack a phase.
    executed: Executed = Executed()
    quality: Quality | None = None
    tasks: list[TaskScore] = []
    answers: AnswerCounts | None = None
    notes: list[Note] = []
    failure_log: str | None = None
    script: str | None = None  # The file beside this one.

    @property
    def phases(self) -> list[str]:
        return sorted(
            self.rounds[0].phases if self.rounds else (), key=lambda name: _PHASE_ORDER.get(name, 3)
        )

    def samples(self, phase: str) -> list[Samples]:
        return [measured.phases[phase] for measured in self.rounds if phase in measured.phases]

    def round_latencies(self, phase: str) -> list[float]:
        typical = statistics.fmean if self.counts_all_tokens(phase) else statistics.median
        return [typical(samples.latencies_ms) for samples in self.samples(phase)]

    def latency_ms(self, phase: str) -> float:
        if self.counts_all_tokens(phase):
            return statistics.fmean(
                self.round_latencies(phase), [samples.passes for samples in self.samples(phase)]
            )
        return statistics.median(self.round_latencies(phase))

    def counts_all_tokens(self, phase: str) -> bool:
        return any(samples.tokens_per_pass for samples in self.samples(phase))

    def compression(self) -> tuple[bool, float, float, bool, str, bool, bool]:
        """Sorts the least compressed first."""
        subject = self.subject
        return (
            subject.hybrid,
            -round(subject.weight_bits or 0),
            round(subject.sparsity or 0, 1),
            bool(subject.int8_activation_share),
            self.case.variant,
            bool(self.case.quantized_cache),
            self.case.kernel != "stock",
        )
