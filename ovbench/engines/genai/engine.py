"""OpenVINO GenAI as an engine: the settings of a load, and the cases that they make."""

import itertools
from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ovbench.engines.base import Candidate, Job, Setup
from ovbench.engines.genai.setup import ServingSetup
from ovbench.engines.openvino.family import OpenVinoFamily, OpenVinoSettings
from ovbench.errors import InputError
from ovbench.models.attention import caps_attention
from ovbench.results.schema import AUTO_USERS, MOST_USERS, SERVE, Case
from ovbench.results.slo import USUAL_SLO, Slo
from ovbench.settings import Flag, Keyword, Sequences, Several
from ovbench.sources.chats import Chat
from ovbench.sources.prompts import load_prompts

_USUAL_USERS = (1, 4, 16)


def _users(given: object) -> int | str:
    text = str(given).strip().lower()
    if text != AUTO_USERS and not (text.isdecimal() and 1 <= int(text) <= MOST_USERS):
        raise ValueError(f"give counts from 1 to {MOST_USERS:,}, or auto")
    return text if text == AUTO_USERS else int(text)


def _flag(name: str, metavar: str, text: str, sweep: str | bool = True) -> Flag:
    return Flag(metavar, text, sweep=sweep, needs_engine=name)


class LoadSettings(OpenVinoSettings):
    users: Annotated[
        Several[Annotated[int | Literal["auto"], BeforeValidator(_users)]] | None,
        _flag(
            "--users",
            "N,...",
            "Requests in flight, for serve. auto finds the most that keep --slo.  [default: 1,4,16]",
        ),
    ] = None
    rate: Annotated[
        Several[Annotated[float, Field(ge=1e-4, le=1e5)]] | None,
        _flag("--rate", "R,...", "Requests that arrive in a second, for serve.", "rates"),
    ] = None
    prompts: Annotated[
        str | None,
        BeforeValidator(str),
        _flag("--prompts", "FILE", "Prompts or chats to serve.  [default: random tokens]"),
    ] = None
    slo: Annotated[
        Annotated[str, AfterValidator(lambda text: str(Slo.parse(text)))] | None,
        _flag("--slo", "SLO", f"The latencies to keep at p99.  [default for auto: {USUAL_SLO}]"),
    ] = None
    requests: Annotated[
        Annotated[int, Field(ge=1, le=1_000_000)] | None,
        _flag("--requests", "N", "Requests to time at each load.  [default: 100, or from 16 as time allows]"),
    ] = None
    prefix_caching: Annotated[
        bool, _flag("--prefix-caching", "", "Let requests share the cache of a common beginning.")
    ] = False
    cache_size: Annotated[
        Annotated[float, Field(gt=0, le=1e5)] | None,
        _flag("--cache-size", "GB", "The KV cache of serve.  [default: what the load needs]"),
    ] = None
    batched_tokens: Annotated[
        Sequences | None,
        _flag("--batched-tokens", "N", "The most tokens in one pass of serve.  [default: 256]"),
    ] = None
    # Other groups declare these.
    new_tokens: Any = None
    chat: Keyword[Chat] = "auto"


class GenAi(OpenVinoFamily):
    name = "genai"
    workloads = (SERVE,)
    asked_by = "--workload serve"
    settings_type = LoadSettings
    settings: LoadSettings

    def require_workloads(self, workloads: Collection[str]) -> None:
        settings = self.settings
        if settings.prompts:
            load_prompts(settings.prompts)
        most = max((users for users in settings.users or () if isinstance(users, int)), default=0)
        if settings.batched_tokens and settings.batched_tokens < most:
            raise InputError(
                f"--batched-tokens must be at least the {most} users, who each need a token a pass."
            )

    def variations(self, asked: Case, candidate: Candidate) -> Iterator[dict[str, Any]]:
        if not asked.workload:
            yield from super().variations(asked, candidate)
            return
        settings = self.settings
        specific = settings.model_dump(include={"cache_size", "batched_tokens"}) | {
            "batch": None,
            "streams": None,
            "hint": settings.hint or "latency",
            "prefix_caching": settings.prefix_caching,
        }
        if settings.prompts:
            prompts = load_prompts(settings.prompts)
            specific |= {"prompts": prompts.label, "context": None}
            specific |= {"new_tokens": None} if prompts.has_answers and not settings.new_tokens else {}
        counts = settings.users or (() if settings.rate else _USUAL_USERS)
        loads = [*({"users": users} for users in counts), *({"rate": rate} for rate in settings.rate or ())]
        for load, shared in itertools.product(loads, list(super().variations(asked, candidate))):
            slo = settings.slo or (USUAL_SLO if load.get("users") == AUTO_USERS else None)
            yield shared | specific | load | {"slo": slo}

    def refusal(self, case: Case, candidate: Candidate) -> str | None:
        if case.workload and caps_attention(candidate.config):
            return "Continuous batching would leave out the cap in its attention. Use --workload generate."
        return super().refusal(case, candidate)

    def set_up(self, job: Job) -> Setup:
        settings = self.settings
        prompts = load_prompts(settings.prompts) if settings.prompts else None
        return ServingSetup(job, settings.int8_form, prompts, settings.chat, settings.requests)
