import itertools
import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.bench.workloads.serve.capacity import next_users
from ovbench.engines.serving.conversations import TokenTurn, conversations_of
from ovbench.engines.serving.session import OnePassLate
from ovbench.engines.serving.traffic import Answer, Ask, poisson_arrivals
from ovbench.results.capacity import bracket, machines_for
from ovbench.results.serving import load_ratio
from ovbench.results.slo import Slo
from ovbench.results.turn_statistics import ratio_of_sums
from ovbench.system.errors import InputError
from tests.serving.simulated import Batching, serve


@pytest.mark.parametrize("rest", [0, 7.0])
def test_users_get_the_pass_time_whatever_happens_between_time_slices(rest):
    row = serve(Batching(0.010, 0.002), users=5, counts=[5] * 8, rest=rest, slo="tpot=21ms").figures()
    assert row["requests"] == 40 and row["slo_met"]
    for key in ("ttft_ms", "ttft_p99_ms", "tpot_ms", "tpot_p99_ms"):
        assert row[key] == pytest.approx(20)
    assert (row["tokens_per_s"], row["goodput"], row["latency_ms"]) == pytest.approx((250, 25, 200))


@pytest.mark.parametrize(("users", "ttft_ms"), [(1, 10), (2, 20)])
def test_a_next_request_misses_the_pass_that_has_begun_for_others(users, ttft_ms):
    class Late(OnePassLate):
        now = property(lambda self: self._server.now, lambda *_: None)

    assert serve(Late(Batching(0.010)), users).figures()["ttft_ms"] == pytest.approx(ttft_ms)


def test_users_who_wait_for_a_seat_have_it_in_their_first_token():
    row = serve(Batching(0.01, seats=1), users=3, counts=[30], slo="ttft=200ms").figures()
    assert (row["ttft_ms"], row["tpot_ms"], row["tokens_per_s"]) == pytest.approx((210, 10, 100))
    assert (row["slo_met"], row["goodput"], row["preempted_requests"]) == (False, 0, 0)


def test_a_rate_gives_the_waits_of_lindleys_recursion_and_of_the_md1_formula():
    service, rate, count = 0.1, 6.0, 20_000
    load = serve(Batching(0.05, seats=1), None, poisson_arrivals(rate), [100] * 200, new_tokens=2, rest=3.0)
    free, waits = 0.0, []
    for due in itertools.islice(poisson_arrivals(rate), 4 + count):
        waits.append(max(0.0, free - due))
        free = due + waits[-1] + service
    measured = [request.ttft_ms / 1000 - 0.05 for request in load.requests]
    assert measured == pytest.approx(waits[4:], abs=1e-6)
    busy = rate * service
    assert statistics.fmean(measured) == pytest.approx(busy * service / (2 * (1 - busy)), rel=0.05)
    assert load.tokens_per_s == pytest.approx(2 * rate, rel=0.02) and not load.falls_behind


@pytest.mark.parametrize("rate", [30, 1e4])
def test_a_rate_beyond_the_server_shows_its_queue_and_its_real_throughput(rate):
    load = serve(Batching(0.01, seats=1), None, poisson_arrivals(rate), [60])
    assert load.falls_behind and load.tokens_per_s == pytest.approx(100)
    assert load.percentile("ttft_ms", 99) > 3000


def test_a_dropped_request_is_counted_and_breaks_the_slo():
    row = serve(Batching(0.01, drops={9}), users=2, counts=[20], slo="ttft=1s").figures()
    assert (row["requests"], row["failed_requests"], row["slo_met"]) == (20, 1, False)
    assert row["goodput"] == pytest.approx(19 / 20 * row["requests_per_s"])


def test_the_speed_up_is_of_throughput_for_users_and_of_latency_at_a_rate():
    slow, fast = (serve(Batching(base), users=4, counts=[3] * 9) for base in (0.03, 0.02))
    ratio, paired = load_ratio(slow, fast, same_run=True)
    assert paired and ratio.low < 1.5 < ratio.high < 1.56 and ratio.value == pytest.approx(1.5)
    assert load_ratio(slow, fast, same_run=False) == (pytest.approx((1.5, None, None)), False)
    slow, fast = (serve(Batching(base), None, poisson_arrivals(0.01), [3] * 9) for base in (0.03, 0.02))
    assert slow.tokens_per_s == pytest.approx(fast.tokens_per_s)
    assert load_ratio(slow, fast, same_run=True)[0].value == pytest.approx(1.5, rel=0.01)


def test_the_interval_of_a_ratio_of_sums_covers_the_truth():
    noise, covered = random.Random(0), 0
    for _ in range(400):
        works, steady = [noise.choice((1, 5)) for _ in range(16)], noise.gauss(1, 0.012)
        pairs = [
            ((2 * work * steady * noise.gauss(1, 0.1), 9), (work * noise.gauss(1, 0.1), 9)) for work in works
        ]
        ratio = ratio_of_sums([pairs])
        covered += ratio.low < 2 < ratio.high
    assert 372 <= covered <= 396


def search(server, slo, count=None, **load):
    loads = []
    while users := next_users(loads, 4096, 256, load.get("think_time")):
        assert users not in [load.users for load in loads]
        loads.append(serve(server(), users, counts=[count or users], slo=slo, **load))
        loads.sort(key=lambda load: load.users)
    return loads


@given(st.integers(0, 39), st.sampled_from([0.0002, 0.002, 0.02]))
def test_the_search_finds_the_capacity_in_few_steps_however_wrong_its_guess(capacity, each):
    loads = search(
        lambda: Batching(0.010, each), f"tpot={10 + 1000 * each * (capacity + 0.5):f}ms", new_tokens=3
    )
    kept, broken = bracket(loads)
    assert (kept.users if kept else 0, broken.users) == (capacity, capacity + 1) and len(loads) <= 11


def test_people_keep_the_response_time_law_and_go_through_their_chats():
    load = serve(Batching(0.010, 0.002), 50, counts=[4000], think_time=5.0)
    mean_seconds = statistics.fmean(request.total_ms for request in load.requests) / 1000
    assert load.figures()["requests_per_s"] == pytest.approx(50 / (5 + mean_seconds), rel=0.04)
    turns = [TokenTurn([7, 7, 1], 2, 2), TokenTurn([7, 7, 1, 5, 5, 2], 1, 2, 1, 2)]
    first, again = map(conversations_of(turns, 10), (0, 1))
    assert (first.prompt, again.prompt) == ([7, 7, 1], [7, 7, 2])
    second = again.follow_up(Answer([8, 9]))
    assert second == Ask([7, 7, 2, 8, 9, 2], 1, None, [7, 7, 2, 8, 9])


def test_the_interval_of_the_machines_covers_what_a_long_run_finds(monkeypatch):
    def server():
        return Batching(0.010, 0.002, seats=2)

    (truth, _), covered = bracket(search(server, "ttft=300ms", 20_000, think_time=5.0)), 0
    for seed in range(40):
        monkeypatch.setattr("ovbench.engines.serving.traffic._SEED", seed)
        found = machines_for(10_000, search(server, "ttft=300ms", 100, think_time=5.0))
        covered += found["machines_low"] <= math.ceil(10_000 / truth.users) <= found["machines_high"]
    assert covered >= 36


def test_a_verdict_waits_until_more_requests_cannot_change_it():
    def verdict(slo, count):
        return serve(Batching(0.010), 1, counts=[count], slo=slo).verdict

    assert [verdict("ttft=5ms", 1), verdict("ttft=5ms", 2)] == [None, False]
    assert [verdict("ttft=20ms", 3), verdict("ttft=20ms", 4), verdict("ttft=10.2ms", 20)] == [
        None,
        True,
        None,
    ]


@given(st.integers(1, 10**7), st.integers(1, 10**5))
def test_an_slo_survives_its_spelling(first, later):
    slo = Slo.parse(f" TPOT = {later / 10} ms, ttft<{first / 1000}s,")
    assert slo == pytest.approx((first, later / 10)) and Slo.parse(str(slo)) == slo


@pytest.mark.parametrize("text", ["2s", "ttft=2", "itl=5ms", "ttft=0s", "ttft=1s,ttft=2s", ""])
def test_an_slo_that_is_unclear_is_refused(text):
    with pytest.raises(InputError, match="ttft=2s,tpot=200ms"):
        Slo.parse(text)
