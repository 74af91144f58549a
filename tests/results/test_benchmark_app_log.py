import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.results.benchmark_app_log import failure_cause, parse_log


@given(st.lists(st.floats(0.001, 90_000), min_size=1, max_size=6))
def test_latencies_are_milliseconds_whatever_the_printed_unit(latencies):
    medians = [
        f"[ INFO ]    Median:  {f'{ms * 1000:.2f} us' if ms < 1 else f'{ms:.2f} ms'}" for ms in latencies
    ]
    log = parse_log("\n".join(["[ INFO ] Count:   9 iterations", "[ INFO ] Duration:  12.50 ms", *medians]))
    assert log.median_ms == pytest.approx(latencies[0], rel=0.006)
    assert (log.count, log.duration_ms) == (9, 12.5)


def test_the_cause_is_found_under_the_error_mark():
    text = (
        "[ INFO ] Loading\n[ ERROR ] Exception from src/core.cpp:12:\nException from src/plugin.cpp:3:\n"
        "Wrong value for KEY\n\nTraceback (most recent call last):\n  File ...\n"
    )
    assert parse_log(text) is None
    assert failure_cause(text) == "Wrong value for KEY"
