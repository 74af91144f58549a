import cProfile
import pstats
import re

import numpy as np
import pytest
from scipy import stats

from ovbench import InputError, load_results
from ovbench.reporting.formats import renderer
from ovbench.results.rows import make_rows
from ovbench.results.schema import Samples, TaskScore
from tests import tiny
from tests.results.factory import MACHINE, generated, record, rows_of, scored, timed


def test_pairing_cancels_drift_and_the_interval_is_students():
    baseline, faster = [10, 21, 39, 80], [5, 10, 20, 41]
    row = rows_of([timed("w8a8", faster), timed("fp32", baseline)])[0]
    expected = np.exp(stats.ttest_rel(np.log(baseline), np.log(faster)).confidence_interval())
    assert (row["speedup_low"], row["speedup_high"]) == pytest.approx(tuple(expected))
    assert 1.85 < row["speedup_low"] < row["speedup"] < row["speedup_high"] < 2.15
    assert (row["baseline"], row["paired"], row["latency_ms"]) == ("fp32", True, 15)


def test_a_run_on_our_kernel_alone_has_its_baseline_there_and_says_so():
    ours = [timed("int8", [6, 6], kernel="packed"), timed("w4a8", [3, 3], kernel="packed")]
    first, second = make_rows(ours)
    assert first.is_baseline and (second.baseline, second.speedup) == (
        "int8 (packed kernel)",
        pytest.approx(2),
    )
    assert make_rows([*ours, timed("int8", [9, 9])])[1].speedup == pytest.approx(3)
    assert make_rows([*ours, timed("int8", [], status="failed")])[1].speedup is None
    assert make_rows([timed("int8", [9, 9], run="0"), ours[0]])[1].speedup == pytest.approx(1.5)


@pytest.mark.parametrize(
    "difference", [{"context": 64}, {"threads": 1}, {"machine": MACHINE.model_copy(update={"cpu": "Other"})}]
)
def test_unlike_rows_get_no_speedup(difference):
    assert rows_of([timed("fp32", [4, 4]), timed("w8a8", [2, 2], **difference)])[1]["speedup"] is None


def test_separate_runs_are_marked_unpaired_and_get_no_interval():
    row = rows_of([timed("fp32", [4, 4]), timed("w8a8", [2, 2], run="2")])[1]
    assert (row["speedup"], row["paired"], row["speedup_low"]) == (2, False, None)


def test_a_failed_baseline_is_not_replaced():
    failed, row = rows_of([timed("fp32", [4], status="failed"), timed("w8a8", [2, 2])])
    assert (failed["latency_ms"], failed["phase"], row["speedup"]) == (None, None, None)


def test_the_baseline_can_be_named():
    records = [timed("fp32", [4, 4]), timed("w8a8", [2, 2])]
    assert rows_of(records, "w8a8")[0]["speedup"] == pytest.approx(0.5)
    with pytest.raises(InputError, match="Did you mean 'w8a8'"):
        rows_of(records, "w8a9")


def test_scores_on_different_texts_never_stand_beside_each_other():
    rows = rows_of(
        [timed("fp32", [4]), timed("w8a8", [2]), scored("fp32", 20, "a", "2"), scored("w8a8", 9, "b", "3")]
    )
    assert [(row["phase"], row["perplexity"]) for row in rows] == [
        ("step", None),
        ("step", 9),
        ("quality", 20),
        ("quality", 9),
    ]


def test_a_bad_file_is_named_and_the_rest_are_read(tmp_path, capsys):
    (tmp_path / "good.json").write_text(timed("fp32", [4]).result.model_dump_json())
    (tmp_path / "cut.json").write_text('{"schema_version": 1, "ru')
    (tmp_path / "future.json").write_text('{"schema_version": 99}')
    assert [row["latency_ms"] for row in load_results(tmp_path)] == [4]
    messages = capsys.readouterr().err
    assert "cut.json" in messages
    assert "newer ovbench" in messages


def test_tokens_a_second_agree_with_the_speed_up_despite_a_slow_token():
    slow, fast = generated("fp32", [10, 10]), generated("w8a8", [5, 5])
    for measured in fast.result.rounds:
        measured.phases["decode"] = Samples(latencies_ms=[5, 5, 50], passes=3, tokens_per_s=50)
    _, baseline, _, row = rows_of([slow, fast])
    assert row["tokens_per_s"] / baseline["tokens_per_s"] == pytest.approx(row["speedup"]) == 2
    assert row["mean_tokens_per_s"] == 50


def test_another_build_of_one_recipe_does_not_lend_its_score():
    timing, score = timed("w8a8", [5]), scored("w8a8", 20, "a", "2")
    timing.result.subject.checksum, score.result.subject.checksum = "one", "another"
    assert [row["perplexity"] for row in rows_of([timing, score])] == [None, 20]


@pytest.mark.parametrize("runs", [1, 10**6])
def test_the_work_of_rows_grows_as_their_number(runs):
    def calls(count):
        records = [
            made
            for index in range(count)
            for name in ("fp32", "w8a8")
            for made in (timed(name, [5, 6], run=str(index % runs)), scored(name, 20, "a", str(index % runs)))
        ]
        with cProfile.Profile() as profile:
            rows_of(records)
        return pstats.Stats(profile).total_calls

    calls(1)  # It imports what it needs.
    assert calls(200) <= 10.5 * calls(20)


def test_compressed_weights_without_int8_math_are_explained():
    record = timed("int8", [5])
    record.result.executed.int8_share = 0
    table = renderer("table", details=True)(make_rows([record]))
    assert re.search(r"int8 math\n-+\nint8 .* 0%", table) and "Compressed weights alone give 0%" in table


@pytest.mark.parametrize("value", ["NaN", "Infinity"])
def test_a_result_with_a_figure_that_is_no_number_is_named(tmp_path, value):
    (tmp_path / "a.json").write_text(
        generated("fp32", [12.5, 13]).result.model_dump_json().replace("12.5", value)
    )
    assert "is damaged at 'rounds.0" in tiny.cli("report", "a.json", cwd=tmp_path, expect=2).stderr


def test_a_float_cache_stands_in_for_the_source_before_a_quantized_one():
    records = [record("w4a8", kv_dtype=cache) for cache in ("u8", "f16")]
    for one, value in zip(records, (0.8, 0.5), strict=True):
        one.result.tasks = [TaskScore(task="t", metric="acc", value=value, settings="")]
    assert [row["score_recovered"] for row in rows_of(records)] == [1.6, 1]
