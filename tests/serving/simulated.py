"""Servers whose answers are known."""

from ovbench.engines.serving.traffic import Ask, Crowd, Event, Traffic
from ovbench.results.schema import Round
from ovbench.results.serving import Load
from ovbench.results.slo import Slo


class Batching:
    """A pass gives each of the first `seats` requests a token, and takes `base` + `each` for each of them."""

    def __init__(self, base, each=0.0, seats=10**6, drops=()):
        self.now, self._left, self._costs, self._seats, self._drops = 0.0, {}, (base, each), seats, drops

    def add(self, request, ask):
        self._left[request] = ask.new_tokens

    def step(self):
        running, events = list(self._left)[: self._seats], []
        self.now += self._costs[0] + self._costs[1] * len(running)
        for request in running:
            self._left[request] -= 1
            failure = "dropped" if request in self._drops else None
            events.append(
                Event(request, [0] * (not failure), bool(failure) or not self._left[request], failure)
            )
            if events[-1].has_ended:
                del self._left[request]
        return events


def serve(
    server,
    users=None,
    arrivals=None,
    counts=(40,),
    new_tokens=10,
    slo=None,
    rest=0.0,
    warm=4,
    think_time=None,
):
    traffic = Traffic(
        server, lambda _: Ask([1, 2], new_tokens), Crowd(users, arrivals, think_time), lambda: server.now
    )
    traffic.pass_tokens = 256
    traffic.warm(warm)
    for count in counts:
        server.now += rest
        *_, has_throughput = traffic.time_slice(count)
    while not has_throughput:
        *_, has_throughput = traffic.time_slice(1)
    assert traffic.drain()
    return Load(users, [Round(phases={}, served=traffic.served())], Slo.parse(slo) if slo else None)
