import json

import pytest

from ovbench.decision.quality_gate import not_within_budget
from ovbench.results.budget import Budget
from ovbench.results.rows import make_rows
from tests import tiny
from tests.results.factory import MACHINE, record, scored, timed

OLD = [timed("w8a8", [10, 10.2, 9.9]), scored("w8a8", 20, "a", "1")]


def gate(tmp_path, new, *flags, expect, old=OLD):
    for name, records in (("old", old), ("new", new)):
        (tmp_path / name).mkdir()
        for index, one in enumerate(records):
            (tmp_path / name / f"{index}.json").write_text(one.result.model_dump_json())
    return tiny.cli("compare", "old", "new", *flags, cwd=tmp_path, expect=expect)


@pytest.mark.parametrize(
    ("new", "flags", "status", "verdict"),
    [
        (OLD, [], 0, "not resolved"),
        ([timed("w8a8", [12, 12.1, 12.2]), OLD[1]], [], 1, "FAIL: slower"),
        ([timed("w8a8", [12, 12.1, 12.2]), OLD[1]], ["--fail-slower", "25%"], 0, "slower"),
        ([timed("w8a8", [9, 12, 18]), OLD[1]], [], 0, "not resolved"),
        (
            [timed("w8a8", [5, 5.1, 5], machine=MACHINE.model_copy(update={"versions": {"a": "2"}})), OLD[1]],
            [],
            0,
            "faster",
        ),
        ([OLD[0], scored("w8a8", 21, "a", "2")], ["--fail-perplexity", "4"], 1, "FAIL: worse"),
        ([timed("w8a8", [], status="failed"), OLD[1]], [], 1, "failed in NEW"),
        ([OLD[0]], [], 1, "missing in NEW"),
    ],
)
def test_the_gate(tmp_path, new, flags, status, verdict):
    assert verdict in gate(tmp_path, new, *flags, expect=status).stdout


@pytest.mark.parametrize(("limit", "status"), [("1%", 1), ("2%", 0)])
def test_a_limit_holds_though_it_is_finer_than_the_verdicts(tmp_path, limit, status):
    old, new = ([timed("w8a8", [ms, ms * 1.0001, ms * 0.9999])] for ms in (10, 10.15))
    assert "the same within 2%" in gate(tmp_path, new, "--fail-slower", limit, old=old, expect=status).stdout


@pytest.mark.parametrize(
    ("new", "difference"),
    [
        ([timed("w8a8", [10], context=64)], "context (512 and 64)"),
        ([timed("w8a8", [10], threads=4)], "threads (None and 4)"),
        ([timed("w8a8", [10], hint="throughput")], "hint"),
        (
            [timed("w8a8", [10], machine=MACHINE.model_copy(update={"cpu": "Other"}))],
            "cpu (Test CPU and Other)",
        ),
        ([OLD[0], scored("w8a8", 20, "b", "2")], "scored text"),
        ([timed("int4", [10])], "share no model and variant"),
    ],
)
def test_unlike_cases_are_refused_with_the_difference(tmp_path, new, difference):
    assert difference in gate(tmp_path, new, expect=2).stderr


def test_json_has_the_change(tmp_path):
    changes = json.loads(
        gate(tmp_path, [timed("w8a8", [5, 5.1, 4.95]), OLD[1]], "--format", "json", expect=0).stdout
    )
    assert [change["change"] for change in changes] == pytest.approx([-0.5, 0])


@pytest.mark.parametrize(
    ("old", "new", "flag", "verdict"),
    [
        (OLD[:1], OLD[:1], "--fail-perplexity", "OLD has no score"),
        (OLD[:1], OLD, "--fail-perplexity", "OLD has no score"),
        ([OLD[0], record("w8a8", status="skipped")], OLD, "--fail-perplexity", "skipped in OLD"),
        ([*OLD, timed("int4", [5])], [*OLD, timed("int4", [5])], "--fail-perplexity", "OLD has no score"),
        (OLD[1:], OLD[1:], "--fail-slower", "OLD has no timing"),
    ],
)
def test_a_limit_that_cannot_be_checked_fails(tmp_path, old, new, flag, verdict):
    done = gate(tmp_path, new, flag, "1%", "--format", "json", old=old, expect=1)
    (failure,) = (change for change in json.loads(done.stdout) if change["fails"])
    assert failure["verdict"].startswith(f"not checked: {verdict}")


def test_without_the_flag_a_missing_score_is_named(tmp_path):
    assert "Perplexity was not checked" in gate(tmp_path, OLD[:1], old=OLD[:1], expect=0).stderr


def test_a_case_that_fails_only_in_new_fails(tmp_path):
    assert (
        "FAIL: failed in NEW" in gate(tmp_path, [*OLD, timed("int4", [], status="failed")], expect=1).stdout
    )


def test_the_limit_against_the_source_fails_without_a_score():
    def failing(*records):
        rows = make_rows([timed("fp32", [9]), scored("fp32", 20, "a", "1", 0.2), *records])
        return [sentence.split()[0] for sentence in not_within_budget(rows, Budget(0.2))]

    assert failing(OLD[0], scored("w8a8", 20.1, "a", "1", 0.2), timed("int4", [], status="skipped")) == []
    assert failing(OLD[0], scored("w8a8", 30, "a", "1", 0.2)) == ["w8a8"]
    assert failing(OLD[0]) == failing(record("w8a8", status="skipped")) == ["w8a8"]
