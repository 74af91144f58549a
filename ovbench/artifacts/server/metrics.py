"""What /metrics shows to Prometheus."""

import contextlib
import time
from collections.abc import AsyncGenerator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from .model import Answer

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "ovbench_requests",
            "Requests by their status. 499 is a client that left.",
            ["status"],
            registry=registry,
        )
        self.in_flight = Gauge("ovbench_requests_in_flight", "Requests that run or wait.", registry=registry)
        self._prompt, self._generated = (
            Counter(f"ovbench_{kind}_tokens", f"The {kind} tokens of all requests.", registry=registry)
            for kind in ("prompt", "generation")
        )
        self._first, self._later, self._whole = (
            Histogram(f"ovbench_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)
            for name, meaning in (
                ("time_to_first_token", "From a request's arrival."),
                ("time_per_output_token", "A request's mean after its first token."),
                ("request_duration", "Of requests that were answered to their end."),
            )
        )

    async def watching(
        self, pieces: AsyncGenerator[str, None], answer: Answer, arrived: float
    ) -> AsyncGenerator[str, None]:
        first = None
        self._prompt.inc(len(answer.prompt))
        try:
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    if first is None:
                        self._first.observe((first := time.monotonic()) - arrived)
                    yield piece
        finally:
            self._generated.inc(answer.tokens)
        self._whole.observe((now := time.monotonic()) - arrived)
        if first and answer.tokens > 1:
            self._later.observe((now - first) / (answer.tokens - 1))
