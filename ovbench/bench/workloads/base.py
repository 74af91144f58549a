"""What a workload is: its settings, the cases that they make, and its method of timing those."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from ovbench.bench.timing.method import Method, Timing
from ovbench.engines.serving.plan import Demand
from ovbench.results.schema import Kind
from ovbench.system.errors import InputError
from ovbench.system.settings import Flag, Keyword, Length, Sequences, Settings, Several
from ovbench.text.chats import Chat
from ovbench.text.prompts import load_prompts


class Lengths(Settings):
    """All their combinations run."""

    batch: Annotated[Several[Sequences], Flag("N,...", "Sequences at once.", "batch_sizes")] = (1,)
    context: Annotated[Several[Length], Flag("N,...", "Tokens in the prompt or cache.", "input_lengths")] = (
        512,
    )
    new_tokens: Annotated[Several[Length], Flag("N,...", "Tokens to generate.", "output_lengths")] = (32,)


class Prompting(Lengths):
    prompts: Annotated[
        str | None,
        BeforeValidator(str),
        Flag(
            "FILE", "Prompts or chats to time.  [default: random tokens]", sweep=True, needs_owner="--prompts"
        ),
    ] = None
    chat: Keyword[Chat] = "auto"  # Another group declares it.

    def require_prompts(self, *, is_only: bool) -> None:
        if self.prompts:
            if is_only and "context" in self.model_fields_set:
                raise InputError("Real prompts have their own lengths. Leave out --context.")
            load_prompts(self.prompts)


class Workload(ABC):
    name: ClassVar[str]
    kind: ClassVar[Kind]  # Every engine that offers this can run it.
    engine: ClassVar[str] = "genai"  # For variants, unless another is named.
    is_usual: ClassVar[bool] = False  # It runs when none is named.
    settings_type: ClassVar[type[Lengths]] = Lengths

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @property
    def demand(self) -> Demand | None:
        return None

    def require_settings(self, *, is_only: bool) -> None:
        """Raises InputError for one that makes no sense."""

    def works(self) -> Iterator[dict[str, Any]]:
        """For each case that its settings make, the keys that it decides."""
        settings = self.settings
        lengths = [None] if self.kind is Kind.STEP else settings.new_tokens
        for batch, context, new_tokens in itertools.product(settings.batch, settings.context, lengths):
            yield {"batch": batch, "context": context, "new_tokens": new_tokens}

    @abstractmethod
    def method(self, timing: Timing) -> Method: ...
