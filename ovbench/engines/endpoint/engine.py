"""An OpenAI-compatible server as an engine. Its targets are URLs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field

from ovbench.artifacts.artifact import Artifact
from ovbench.engines.base import Engine, Job, Setup
from ovbench.engines.commands import PYTHON, Command, Script, Values, engine_command
from ovbench.engines.serving.plan import LoadPlan
from ovbench.engines.serving.requests import described
from ovbench.engines.sessions import Session
from ovbench.results.schema import REMOTE, Case, Kind, Subject
from ovbench.system.errors import InputError, suggest
from ovbench.system.files import hash_json
from ovbench.system.settings import Flag, Settings, as_list, flag_name
from ovbench.text.prompts import load_prompts

_LISTING_SECONDS = 10
_OF_THE_SERVER = ("cache_size", "batched_tokens", "prefix_caching", "threads", "sockets")


class EndpointSettings(Settings):
    served_model: Annotated[
        tuple[str, ...],
        BeforeValidator(as_list),
        Flag(
            "NAME,...", "The model to ask a URL for, or one for each URL.  [default: the one that it lists]"
        ),
    ] = ()
    tokenizer: Annotated[
        str | None,
        BeforeValidator(str),
        Flag("SOURCE", "Counts the tokens where a URL streams no usage: a folder or a Hub id."),
    ] = None
    request_timeout: Annotated[
        float, Field(gt=0, le=86_400), Flag("SECONDS", "A request to a URL that takes longer fails.")
    ] = 300


@dataclass(frozen=True)
class Endpoint(Artifact):
    url: str = ""
    served_model: str = ""

    def subject(self) -> Subject:
        return Subject(path=self.url, fingerprint=hash_json([self.url, self.served_model]))


class EndpointEngine(Engine[Endpoint]):
    name = "endpoint"
    settings_type = EndpointSettings
    settings: EndpointSettings
    runs = Endpoint
    kinds = (Kind.LOAD,)

    def targets_among(self, references: Sequence[str]) -> dict[str, Endpoint]:
        """All go by the first one's model, so that they stand in one table."""
        urls = {reference: _base_url(reference) for reference in references if "://" in reference}
        if not urls:
            for name in self.settings.model_fields_set:
                raise InputError(f"{flag_name(name)} is for a server. Give its URL as the TARGET.")
            return {}
        from ovbench.engines.endpoint.dialect import load_counter

        named, distinct = self.settings.served_model, list(dict.fromkeys(urls.values()))
        if len(named) not in (0, 1, len(distinct)):
            raise InputError("Give one --served-model for all URLs, or one for each.")
        if self.settings.tokenizer:
            load_counter(self.settings.tokenizer)
        models = {
            url: _model_at(url, named[at % len(named)] if named else None) for at, url in enumerate(distinct)
        }
        model = Path(models[distinct[0]]).name.lower() or "model"
        return {
            reference: Endpoint(
                model, url.partition("://")[2].removesuffix("/v1"), {}, url=url, served_model=models[url]
            )
            for reference, url in urls.items()
        }

    def variations(self, asked: Case, artifact: Endpoint) -> list[dict[str, Any]]:
        for name in (name for name in _OF_THE_SERVER if asked.flat()[name]):
            raise InputError(f"{flag_name(name)} cannot change the server at {artifact.url}. Set it there.")
        return [{"device": REMOTE}] if asked.kind is Kind.LOAD else []

    def settled(self, case: Case) -> Case:
        return case

    def set_up(self, job: Job[Endpoint]) -> Setup[Endpoint]:
        return _EndpointSetup(job, self.settings)


class _EndpointSetup(Setup[Endpoint]):
    is_remote = True

    def __init__(self, job: Job[Endpoint], settings: EndpointSettings) -> None:
        super().__init__(job)
        assert job.demand
        self._settings, self._demand = settings, job.demand
        self.load = LoadPlan(job.case, job.artifact, job.demand, trust_remote_code=False)

    def prepare(self) -> None:
        self.job.folder.mkdir(parents=True, exist_ok=True)
        if self._demand.prompts:
            prompts = load_prompts(self._demand.prompts)
            count = len(prompts.to_serve(self.load.has_people))
            self.findings.note(f"{described(prompts, count, self.load.reading)}.", "method")
            for note in prompts.notes:
                self.findings.note(note)

    def script(self) -> Script:
        return Script(PYTHON, [self._command()])

    @contextlib.contextmanager
    def open(self) -> Iterator[Session]:
        from ovbench.engines.endpoint.client import Client
        from ovbench.engines.endpoint.loop import parser
        from ovbench.engines.endpoint.session import EndpointLoad

        _, _, _, *flags = self._command().arguments(Path.cwd())
        with Client(self.job.artifact.url, self._settings.request_timeout) as client:
            session = EndpointLoad(client, parser().parse_args(flags))
            self._dialect = session.dialect
            yield session

    def learn_from(self, session: Session) -> None:
        dialect, note = self._dialect, self.findings.note
        counted = "its `usage`" if dialect.has_usage else "--tokenizer, without its chat template"
        note(
            f"It served {dialect.model} at /{dialect.route}, and tokens were counted by {counted}.", "method"
        )
        if not dialect.length_fields:
            note("It takes neither ignore_eos nor min_tokens, so its answers may end early.")
        if self._demand.prompts and not (dialect.tokenizer or self.job.case.new_tokens):
            note(
                "Without --tokenizer, the length of each answer was estimated from its characters.", "method"
            )

    def _command(self) -> Command:
        endpoint, tokenizer = self.job.artifact, self._settings.tokenizer
        place = Path(tokenizer or "").expanduser()
        values: Values = {
            "--url": endpoint.url,
            f"--served-model={endpoint.served_model}": True,  # It may begin with a dash.
            "--tokenizer": place.absolute() if tokenizer and place.exists() else tokenizer,
            "--request-timeout": str(self._settings.request_timeout),
            "--chat": self._demand.chat,
        }
        return engine_command("endpoint", self.job.case, 0, {**self.load.script_flags(), **values})


def _base_url(reference: str) -> str:
    """Results store it, so it may hold no secret."""
    try:
        parts = urlsplit(reference.strip())
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise InputError("A server's URL is like http://127.0.0.1:8000/v1. Check how this one is written.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError("Give the URL without a user, a password or a query. OVBENCH_API_KEY holds the key.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def _model_at(url: str, named: str | None) -> str:
    from ovbench.engines.endpoint.client import Client, Failed
    from ovbench.engines.endpoint.dialect import explained

    with Client(url, _LISTING_SECONDS) as client:
        try:
            listed = client.start(client.models()).result()
        except Failed as failure:
            if named and failure.status == 404:
                return named
            raise InputError(explained(url, failure)) from None
    if named or len(listed) == 1:  # Some take names that they do not list.
        return named or listed[0]
    raise InputError(
        f"{url} lists {len(listed)} models. Name one with --served-model. {suggest('', listed[:20])}"
    )
