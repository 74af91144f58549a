"""The settings of a load, and the cases that they make."""

import itertools
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ovbench.bench.timing.method import Method, Timing
from ovbench.bench.workloads.base import Prompting, Workload
from ovbench.bench.workloads.serve.method import LoadMethod
from ovbench.engines.genai.drafting import DraftSettings
from ovbench.engines.serving.plan import Demand
from ovbench.results.schema import AUTO_USERS, MOST_USERS, Kind
from ovbench.results.slo import USUAL_SLO, Slo
from ovbench.system.errors import InputError
from ovbench.system.settings import Flag, Sequences, Several, as_list
from ovbench.text.prompts import load_prompts

_USUAL_USERS = (1, 4, 16)
_USUAL_THINK_TIME = 20.0
_UNITS = {"ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "": 1}


def _seconds(given: object) -> float:
    if not (found := re.fullmatch(rf"(\d+\.?\d*|\.\d+) *({'|'.join(_UNITS)})", str(given).strip().lower())):
        raise ValueError("give a time such as 20s, 500ms or 2min")
    return float(found[1]) * _UNITS[found[2]]


def _users(given: object) -> int | str:
    text = str(given).strip().lower()
    if text != AUTO_USERS and not (text.isdecimal() and 1 <= int(text) <= MOST_USERS):
        raise ValueError(f"give counts from 1 to {MOST_USERS:,}, or auto")
    return text if text == AUTO_USERS else int(text)


def _flag(name: str, metavar: str, text: str, sweep: str | bool = True) -> Flag:
    return Flag(metavar, text, sweep=sweep, needs_owner=name)


class LoadSettings(Prompting):
    users: Annotated[
        Several[Annotated[int | Literal["auto"], BeforeValidator(_users)]] | None,
        _flag(
            "--users",
            "N,...",
            "Requests in flight, or people with --think-time. auto finds the most that keep --slo.  "
            "[default: 1,4,16]",
        ),
    ] = None
    rate: Annotated[
        Several[Annotated[float, Field(ge=1e-4, le=1e5)]] | None,
        _flag("--rate", "R,...", "Requests that arrive in a second, for serve.", "rates"),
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
    think_time: Annotated[
        Annotated[float, BeforeValidator(_seconds), Field(ge=0, le=86_400)] | None,
        _flag(
            "--think-time", "TIME", "Users pause so long after an answer, such as 20s, and go through chats."
        ),
    ] = None
    target_users: Annotated[
        Annotated[int, Field(ge=1, le=10**9)] | None,
        _flag(
            "--target-users",
            "N",
            f"Count the machines for so many people, who pause for --think-time or {_USUAL_THINK_TIME:g}s.",
        ),
    ] = None
    draft: Annotated[tuple[object, ...], BeforeValidator(as_list)] = ()  # An engine declares it.

    @property
    def pause(self) -> float | None:
        return _USUAL_THINK_TIME if self.target_users and self.think_time is None else self.think_time


class Serve(Workload):
    name, kind = "serve", Kind.LOAD
    settings_type = LoadSettings
    settings: LoadSettings

    @property
    def demand(self) -> Demand:
        return Demand(
            self.settings.prompts,
            self.settings.chat,
            DraftSettings.take({"draft": self.settings.draft}).is_drafting,
        )

    def require_settings(self, *, is_only: bool) -> None:
        settings, given = self.settings, self.settings.model_fields_set
        settings.require_prompts(is_only=is_only)
        if is_only and "batch" in given:
            raise InputError("--workload serve makes its own batches. Use --users instead of --batch.")
        if settings.rate and settings.pause is not None:
            raise InputError(
                "Requests at a --rate come from no users. Leave out --think-time and --target-users."
            )
        if settings.target_users and AUTO_USERS not in (settings.users or [AUTO_USERS]):
            raise InputError("--target-users needs the capacity. Leave out --users, or give --users auto.")
        most = max((users for users in settings.users or () if isinstance(users, int)), default=0)
        if settings.batched_tokens and settings.pause is None and settings.batched_tokens < most:
            raise InputError(
                f"--batched-tokens must be at least the {most} users, who each need a token a pass."
            )

    def works(self) -> Iterator[dict[str, Any]]:
        settings = self.settings
        shared = settings.model_dump(
            include={"cache_size", "batched_tokens", "prefix_caching", "target_users"}
        )
        shared |= {"batch": None, "think_time": settings.pause}
        if settings.prompts:
            prompts = load_prompts(settings.prompts)
            shared |= {"prompts": prompts.label, "context": None}
            if prompts.has_answers and "new_tokens" not in settings.model_fields_set:
                shared["new_tokens"] = None
        counts = settings.users or (
            () if settings.rate else [AUTO_USERS] if settings.target_users else _USUAL_USERS
        )
        loads = [*({"users": users} for users in counts), *({"rate": rate} for rate in settings.rate or ())]
        for lengths, load in itertools.product(super().works(), loads):
            slo = settings.slo or (USUAL_SLO if load.get("users") == AUTO_USERS else None)
            yield lengths | shared | load | {"slo": slo}

    def method(self, timing: Timing) -> Method:
        return LoadMethod(timing, self.settings.requests)
