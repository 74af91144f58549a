"""The routes, who may use them, and how much they take."""

import asyncio
import contextlib
import hmac
import ipaddress
import time
from collections.abc import Iterator

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .metrics import Metrics
from .model import Model
from .protocol import ChatRequest, CompletionRequest, Refusal
from .replies import Reply, event
from .worker import Failed

KEY_VARIABLE = "OVBENCH_API_KEY"
MOST_BODY_BYTES = 4 << 20
_CLIENT_LEFT = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def make_app(model: Model, key: str) -> FastAPI:
    service, started = _Service(model), int(time.time())
    app = FastAPI(
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    card = {"id": model.names[0], "object": "model", "created": started, "owned_by": "ovbench"}
    card["max_model_len"] = model.deployment.most_tokens

    async def admit(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key and not (
            hmac.compare_digest(given.strip().encode("latin-1"), key.encode()) and scheme.lower() == "bearer"
        ):
            raise Refusal(
                "Send the server's key as `Authorization: Bearer KEY`.", None, "invalid_api_key", 401
            )
        # A web page can point a name of its own at this machine, and then read the answers.
        if not key and not is_loopback(request.url.hostname or ""):
            raise Refusal(f"Under another name than localhost, the server needs {KEY_VARIABLE}.", status=403)

    guarded = [Depends(admit)]

    @app.exception_handler(Refusal)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: Refusal | HTTPException) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(
                f"{error.detail}. See /v1/models, /v1/chat/completions and /v1/completions.",
                status=error.status_code,
            )
        service.metrics.requests.labels(error.status).inc()
        return _response_of(error)

    @app.get("/health")
    async def health() -> dict[str, str]:
        try:
            await model.worker.start()
        except Failed as error:
            raise Refusal(str(error), status=503) from None
        return {"status": "ok"}

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def one_model(name: str) -> Response:
        model.require_name(name)
        return JSONResponse(card)

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat() -> Response:
        return _Exchange(service, ChatRequest)

    @app.post("/v1/completions", dependencies=guarded)
    async def completions() -> Response:
        return _Exchange(service, CompletionRequest)

    return app


class _Service:
    def __init__(self, model: Model) -> None:
        self.model, self.metrics, self._in_flight = model, Metrics(), 0
        self.metrics.in_flight.set_function(lambda: self._in_flight)

    @contextlib.contextmanager
    def slot(self) -> Iterator[None]:
        if self._in_flight >= (most := self.model.deployment.max_requests):
            raise Refusal(
                f"The queue is full, with {most} requests. Try again later.", None, "queue_full", 429
            )
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1


class _Exchange(Response):
    """One request, from its body to its last byte. It ends as soon as its client leaves."""

    def __init__(self, service: _Service, kind: type[ChatRequest | CompletionRequest]) -> None:
        super().__init__()
        self._service, self._kind, self._arrived = service, kind, time.monotonic()
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT
        try:
            asked = self._kind.parse(await _body_of(Request(scope, receive)))
            with self._service.slot():
                answering = asyncio.ensure_future(self._answer(asked, send))
                leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
                leaving.add_done_callback(lambda _: answering.cancel())
                await asyncio.wait([answering])
                leaving.cancel()
            if not answering.cancelled():
                last, status = answering.result(), 200
                await self._end(last, scope, receive, send)
        except ClientDisconnect:
            pass
        except (Refusal, Failed) as error:
            refusal = error if isinstance(error, Refusal) else Refusal(str(error), status=500)
            status = refusal.status
            await self._end(
                event(refusal.body) if self._is_streaming else _response_of(refusal), scope, receive, send
            )
        finally:
            self._service.metrics.requests.labels(status).inc()

    async def _answer(self, asked: ChatRequest | CompletionRequest, send: Send) -> Response | bytes:
        """Returns what ends it, which is sent once its slot is free."""
        model, metrics = self._service.model, self._service.metrics
        answer = await model.prepare(asked)
        reply = Reply(answer, model.names[0])
        async with contextlib.aclosing(
            metrics.watching(model.text_of(answer), answer, self._arrived)
        ) as pieces:
            if not asked.stream:
                return JSONResponse(await reply.whole(pieces))
            self._is_streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            async for chunk in reply.events(pieces):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        return reply.last_events()

    @staticmethod
    async def _end(last: Response | bytes, scope: Scope, receive: Receive, send: Send) -> None:
        await (
            send({"type": "http.response.body", "body": last})
            if isinstance(last, bytes)
            else last(scope, receive, send)
        )


async def _body_of(request: Request) -> bytes:
    body, too_large = bytearray(), f"A body may have {MOST_BODY_BYTES >> 20} MiB. Send less."
    if int(request.headers.get("content-length") or 0) > MOST_BODY_BYTES:
        raise Refusal(too_large, None, "request_too_large", 413)
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BODY_BYTES:
            raise Refusal(too_large, None, "request_too_large", 413)
    return bytes(body)


def _response_of(refusal: Refusal) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(refusal.status)
    return JSONResponse(refusal.body, refusal.status, headers)
