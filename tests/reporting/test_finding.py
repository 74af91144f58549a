from ovbench.reporting.finding import finding
from ovbench.results.rows import make_rows
from tests.results.factory import generated


def test_a_faster_prompt_does_not_hide_slower_decoding():
    records = [generated("fp32", [10, 10.1, 10.2]), generated("w8a8", [20, 20.2, 20.4])]
    for measured in records[1].result.rounds:
        measured.phases["prefill"].latencies_ms[0] /= 8
        measured.phases["prefill"].tokens_per_s *= 8
    sentence = finding(make_rows(records))
    assert "w8a8 reads a prompt 4.00 times" in sentence and "But it decodes only 0.50 times" in sentence
