import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from ovbench import InputError, load_results
from ovbench.results.fields import FIELDS
from ovbench.results.rows import make_rows
from ovbench.results.schema import Case
from tests.results.factory import MACHINE, scored, timed


def test_pairing_cancels_drift_and_the_interval_is_students():
    baseline, faster = [10, 21, 39, 80], [5, 10, 20, 41]
    row = make_rows([timed("w8a8", faster), timed("fp32", baseline)])[0]
    expected = np.exp(stats.ttest_rel(np.log(baseline), np.log(faster)).confidence_interval())
    assert (row["speedup_low"], row["speedup_high"]) == pytest.approx(tuple(expected))
    assert 1.85 < row["speedup_low"] < row["speedup"] < row["speedup_high"] < 2.15
    assert (row["baseline"], row["paired"], row["latency_ms"]) == ("fp32", True, 15)


@pytest.mark.parametrize(
    "difference", [{"context": 64}, {"threads": 1}, {"machine": MACHINE.model_copy(update={"cpu": "Other"})}]
)
def test_unlike_rows_get_no_speedup(difference):
    assert make_rows([timed("fp32", [4, 4]), timed("w8a8", [2, 2], **difference)])[1]["speedup"] is None


def test_separate_runs_are_marked_unpaired_and_get_no_interval():
    row = make_rows([timed("fp32", [4, 4]), timed("w8a8", [2, 2], run="2")])[1]
    assert (row["speedup"], row["paired"], row["speedup_low"]) == (2, False, None)


def test_a_failed_baseline_is_not_replaced():
    failed, row = make_rows([timed("fp32", [4], status="failed"), timed("w8a8", [2, 2])])
    assert (failed["latency_ms"], failed["phase"], row["speedup"]) == (None, None, None)


def test_the_baseline_can_be_named():
    records = [timed("fp32", [4, 4]), timed("w8a8", [2, 2])]
    assert make_rows(records, "w8a8")[0]["speedup"] == pytest.approx(0.5)
    with pytest.raises(InputError, match="Did you mean 'w8a8'"):
        make_rows(records, "w8a9")


def test_scores_on_different_texts_never_stand_beside_each_other():
    rows = make_rows(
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


def test_the_manual_lists_every_field_and_no_other():
    page = (Path(__file__).parents[2] / "docs/results.md").read_text()
    cells = [
        line.split("|")[1]
        for line in page.partition("| key | meaning |")[2].splitlines()
        if line[:3] == "| `"
    ]
    assert sorted(key for cell in cells for key in re.findall(r"`(\w+)`", cell)) == sorted(FIELDS)
    assert Case.model_fields.keys() <= FIELDS.keys()
