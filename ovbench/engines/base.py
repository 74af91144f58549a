"""What an engine is. It is given values and returns values: others save and print them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Protocol

import numpy as np

from ovbench.engines.commands import Script
from ovbench.engines.workloads import Session, time_workload
from ovbench.errors import Skipped
from ovbench.results.schema import Case, Findings, Phase, Pinning, Round, Subject
from ovbench.runtime.graph_set import KERNELS, usual_kernel
from ovbench.runtime.llama.gguf_file import GgufFile
from ovbench.runtime.manifest import SourceRecord, TextRecord
from ovbench.runtime.variant import Variant
from ovbench.settings import Flag, Keyword, Settings, Several
from ovbench.sources.source import Source
from ovbench.system.files import hash_json
from ovbench.system.machine import this_machine

Logits = Callable[[np.ndarray], np.ndarray]  # Of every position, for a batch of tokens on an empty cache.
Weights = Literal["variants", "source", "gguf"]


class CacheSettings(Settings):
    kv_dtype: Annotated[
        Several[Keyword[Literal["f32", "f16", "bf16", "u8", "u4"]]] | None,
        Flag("TYPE,...", "f32, f16, bf16, u8 or u4, for generate.  [default: f16]", sweep="kv_dtypes"),
    ] = None


@dataclass(frozen=True)
class Candidate:
    """What a case runs, as far as that is known. A sweep plans before anything is built."""

    model: str
    name: str
    config: dict[str, Any]  # Empty when it is not at hand.
    synthetic: bool = False
    is_hybrid: bool = False
    our_kernel: str | None = None  # It runs with that of ovbench's too, unasked.
    possible_kernels: Sequence[str] = KERNELS
    weight_bytes: int | None = None  # An estimate.
    problem: str | None = None
    recipe_changes: str | None = None  # From the built-in recipe of its name.
    variants: Sequence[Variant] = ()  # Once built. Of a hybrid, the first prefills and the last decodes.
    source: Source | None = None  # This and the next two are for engines that run the source itself.
    recipes: Sequence[str] = ()  # Those that were asked for.
    unmeasured: Sequence[str] = ()  # Those that no other engine runs.
    is_gguf: bool = False
    gguf: GgufFile | None = None  # Once it is made, and llama.cpp is there to read it.

    @classmethod
    def of(cls, *variants: Variant, name: str | None = None) -> "Candidate":
        last = variants[-1]
        known = cls(last.model, name or last.name, last.config, last.synthetic, is_hybrid=len(variants) > 1)
        return replace(known, our_kernel=usual_kernel(last), variants=variants)

    @property
    def usual_kernels(self) -> tuple[str, ...]:
        return ("stock", self.our_kernel) if self.our_kernel else ("stock",)

    @property
    def weights(self) -> Weights:
        """Once it is built."""
        return "gguf" if self.is_gguf else "variants" if self.variants else "source"

    @property
    def made_from(self) -> SourceRecord | None:
        made = self.gguf.record if self.gguf else self.variants[0].manifest if self.variants else None
        return made.source if made else None

    @property
    def calibration(self) -> TextRecord | None:
        made = self.gguf.record if self.gguf else self.variants[0].manifest if self.variants else None
        return made.calibration if made else None

    def require_unchanged(self) -> None:
        if self.gguf:
            self.gguf.require_sound()
        for variant in self.variants:
            variant.require_unchanged()


@dataclass(frozen=True)
class Workspace:
    """Where a command works, and what it is allowed."""

    models: Path
    graph_cache: Path  # For derived graphs that a variant's folder cannot take.
    trust_remote_code: bool
    time_limit: float | None  # For each case.


@dataclass(frozen=True)
class Job:
    """One case, placed on this machine."""

    case: Case
    candidate: Candidate
    workspace: Workspace
    folder: Path  # For the inputs of its script, which runs there.
    pinning: Pinning | None = None
    seconds: int = 0

    def command(self, *words: str) -> list[str]:
        return [*(self.pinning.command if self.pinning else ()), *words]


class Setup(ABC):
    """A case on its way to being timed. Its methods raise Skipped when it turns out not to run."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.findings = Findings(case=job.case)

    @abstractmethod
    def prepare(self) -> Script | None:
        """Write its inputs, and return what repeats one round of it."""

    def probe(self) -> None:  # noqa: B027
        """An untimed run, to find out what will really execute."""

    def learn_from(self, session: Session) -> None:  # noqa: B027
        """What `probe` finds, from a session of `step` or decoding that is loaded anyway."""

    def why_no_turns(self) -> str | None:
        return None

    def tokens_a_pass(self, phase: Phase) -> int:
        case = self.job.case
        return (case.batch or 1) * ((case.context or 1) if phase == "prefill" else 1)

    def memory_needed(self) -> int:
        """An estimate for one session."""
        return 0

    @abstractmethod
    def open(self, phase: Phase | None = None) -> AbstractContextManager[Session]:
        """Start loading the model in a process of its own. With `phase`, it is asked for no other."""

    def take_report(self, report: dict[str, Any]) -> None:  # noqa: B027
        """Add to the findings what a session has reported."""

    def run_round(self) -> Round:
        with self.open() as session:
            report = time_workload(session, self.job.case, self.job.seconds)
            report["peak_rss_mb"] = session.worker and session.worker.peak_rss_mb()
        self.take_report(report)
        return Round.model_validate(report)


class Scored(Protocol):
    """A model whose quality is scored. It is loaded in a child process."""

    @property
    def case(self) -> Case: ...

    @property
    def folder(self) -> Path:
        """Of its tokenizer, or the GGUF file that holds it."""

    def load_logits(self) -> tuple[Logits, str]:
        """Also the inference precision that ran."""

    def load_language_model(self) -> Any:
        """As lm-eval takes it."""


class Engine(ABC):
    name: ClassVar[str]
    settings_type: ClassVar[type[Settings]] = Settings
    runs: ClassVar[Weights] = "variants"  # For the source itself, nothing is built.
    runs_hybrids: ClassVar[bool] = False
    workloads: ClassVar[tuple[str, ...]] = ("step", "generate")
    asked_by: ClassVar[str] = ""  # The flag that brings it in, unless that is --engine.

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def require_workloads(self, workloads: Collection[str]) -> None:  # noqa: B027
        """Raises InputError when a setting makes no sense with them."""

    def variations(self, asked: Case, candidate: Candidate) -> Iterable[dict[str, Any]]:
        """For each case that its settings make of `asked`, the keys that it decides.

        A case without a workload scores quality.
        """
        return [{}]

    def settled(self, case: Case) -> Case:
        """With what is left to the machine filled in, for this one."""
        threads = case.threads or this_machine().default_threads(case.hint or "latency")
        return case.model_copy(update={"threads": threads})

    def refusal(self, case: Case, candidate: Candidate) -> str | None:
        """Why no machine can run it."""
        return None

    def machine_refusal(self, case: Case) -> str | None:
        return None

    def subject(self, case: Case, candidate: Candidate) -> Subject:
        subject = candidate.variants[-1].subject()
        subject.recipe_changes = candidate.recipe_changes
        if candidate.model != candidate.variants[-1].model:  # It is to be compared as that other model.
            subject.source = subject.shape = None
        both = {"fingerprint": hash_json([part.fingerprint for part in candidate.variants]), "hybrid": True}
        return subject.model_copy(update=both) if candidate.is_hybrid else subject

    @abstractmethod
    def set_up(self, job: Job) -> Setup: ...

    def scored(self, job: Job, *, generates: bool) -> tuple[Scored, Findings]:
        raise Skipped(f"--engine {self.name} scores nothing. Use another engine for that.")
