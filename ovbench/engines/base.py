"""What an engine is. It is given values and returns values: others save and print them."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, Protocol, TypeVar

from ovbench.artifacts.artifact import Artifact, Variants
from ovbench.engines.commands import Command, Script
from ovbench.engines.decoding import CachedModel
from ovbench.engines.serving.plan import Demand, LoadPlan
from ovbench.engines.sessions import Call, Remote, Session, remote_session
from ovbench.results.schema import Case, Findings, Kind, Pinning, Subject
from ovbench.system.console import format_bytes
from ovbench.system.errors import Skipped
from ovbench.system.files import preload
from ovbench.system.machine import available_memory, this_machine
from ovbench.system.settings import Flag, Keyword, Settings, Several

_Runs = TypeVar("_Runs", bound=Artifact)


class CacheSettings(Settings):
    kv_dtype: Annotated[
        Several[Keyword[Literal["f32", "f16", "bf16", "u8", "u4"]]] | None,
        Flag("TYPE,...", "The cache: f32, f16, bf16, u8 or u4.  [default: f16]", "kv_dtypes", scores=True),
    ] = None


@dataclass(frozen=True)
class Workspace:
    """Where a command works, and what it is allowed."""

    models: Path
    graph_cache: Path  # For derived graphs that a variant's folder cannot take.
    trust_remote_code: bool
    time_limit: float | None  # For each case.


@dataclass(frozen=True)
class Job(Generic[_Runs]):
    """One case, placed on this machine."""

    case: Case
    artifact: _Runs
    workspace: Workspace
    folder: Path  # For the inputs of its script, which runs there.
    pinning: Pinning | None = None
    seconds: int = 0
    runs_alone: bool = False
    demand: Demand | None = None

    def command(self, *words: str) -> list[str]:
        return [*(self.pinning.command if self.pinning else ()), *words]

    def preload(self, weights: Iterable[Path]) -> None:
        for path in weights:
            preload(path, self.command() if this_machine().numa_nodes > 1 else ())


class Setup(ABC, Generic[_Runs]):
    """A case on its way to being timed. Its methods raise Skipped when it turns out not to run."""

    load: LoadPlan  # Of a case that serves one.
    is_remote = (
        False  # Then it cannot stand still with requests in flight, and this machine's state says nothing.
    )

    def __init__(self, job: Job[_Runs]) -> None:
        self.job = job
        self.findings = Findings(case=job.case)

    @abstractmethod
    def prepare(self) -> None:
        """Write its inputs, and find out what needs an untimed run."""

    def script(self) -> Script | None:
        """What repeats one round of it."""
        return None

    def why_no_turns(self) -> str | None:
        return None

    def tokens_a_pass(self, call: Call) -> int:
        case = self.job.case
        context = round(self.load.prompt_tokens) if self.job.demand else case.context
        return (case.batch or 1) * ((context or 1) if call is Call.PROMPT else 1)

    def memory_needed(self) -> int:
        """An estimate for one session."""
        return 0

    def cache_tokens(self) -> int | None:
        """The room that a load gets, where an export can give it the same."""
        return None

    @abstractmethod
    def open(self) -> AbstractContextManager[Session]:
        """Start loading the model in a process of its own."""

    def learn_from(self, session: Session) -> None:
        """Add to the findings what its first session shows once it is loaded."""

    def take_report(self, report: dict[str, Any]) -> None:
        """Add to the findings what a session has reported."""

    def _start(self, name: str, command: Command) -> AbstractContextManager[Remote]:
        words = self.job.command(sys.executable, *command.arguments(self.job.folder))
        return remote_session(name, words, self.job.folder)

    def _plan_load(self) -> None:
        job = self.job
        assert job.demand
        self.load = LoadPlan(job.case, job.artifact, job.demand, job.workspace.trust_remote_code)
        self.load.read_prompts()
        self.findings.notes += self.load.notes
        self.findings.case = self.findings.case.with_work({"prefix_caching": self.load.prefix_caching})

    def _require_memory(self, needed: int) -> None:
        if needed > (available := available_memory()):
            of_load = self.job.case.kind is Kind.LOAD
            parts = f"weights and a cache for {self.load}" if of_load else "weights, cache and activations"
            smaller = "load, --kv-dtype u8 or --cache-size" if of_load else "variant, --batch or --context"
            raise Skipped(
                f"Its {parts} need about {format_bytes(needed)}, and {format_bytes(available)} of memory "
                f"is available. Free some, or use a smaller {smaller}."
            )


class Scored(Protocol):
    """A model whose quality is scored. It is loaded in a child process."""

    @property
    def case(self) -> Case: ...

    @property
    def folder(self) -> Path:
        """Of its tokenizer, or the GGUF file that holds it."""

    @property
    def config(self) -> dict[str, Any]: ...

    def load(self) -> CachedModel: ...

    def load_for_batches(self) -> Any | None:
        """As lm-eval takes it, if the engine scores several questions at once."""


class Engine(ABC, Generic[_Runs]):
    name: ClassVar[str]
    settings_type: ClassVar[type[Settings]] = Settings
    runs: ClassVar[type[Artifact]] = Variants
    runs_hybrids: ClassVar[bool] = False
    kinds: ClassVar[tuple[Kind, ...]] = (Kind.STEP, Kind.GENERATION)
    takes_prompts: ClassVar[bool] = False  # For a generation.
    withdrawn: ClassVar[Mapping[Kind, str]] = {}  # What it once ran, with what to do instead.
    asked_by: ClassVar[str] = ""  # The flag that brings it in, unless that is --engine.

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def targets_among(self, references: Sequence[str]) -> dict[str, _Runs]:
        """Those that only this engine knows, such as URLs. Nothing is built or scored for them."""
        return {}

    def require_settings(self) -> None:
        """Raises InputError for one that is wrong for every case."""

    def variations(self, asked: Case, artifact: _Runs) -> Iterable[dict[str, Any]]:
        """For each case that its settings make of `asked`, the keys that it decides.

        A case without a workload scores quality.
        """
        return [{}]

    def settled(self, case: Case) -> Case:
        """With what is left to the machine filled in, for this one."""
        return case.updated(
            threads=case.threads or this_machine().default_threads(case.runtime.hint or "latency")
        )

    def refusal(self, case: Case, artifact: _Runs) -> str | None:
        """Why no machine can run it."""
        return None

    def machine_refusal(self, case: Case) -> str | None:
        return None

    def subject(self, case: Case, artifact: _Runs) -> Subject:
        return artifact.subject()

    @abstractmethod
    def set_up(self, job: Job[_Runs]) -> Setup[_Runs]: ...

    def scoring_settings(self) -> object:
        """Those that change a score and are no key of its case."""
        return None

    def scored(self, job: Job[_Runs]) -> tuple[Scored, Findings]:
        raise Skipped(f"--engine {self.name} scores nothing. Use another engine for that.")
