"""What passes a quality budget, and what is said of the rest."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import ovbench
from ovbench.reporting.verdicts import why_not_within
from ovbench.results.budget import checks_in
from ovbench.results.rows import make_rows
from ovbench.results.schema import Quality
from ovbench.results.statistics import paired_share_interval, share_interval
from ovbench.text import overlap
from ovbench.text.builtin import SAMPLES_OF_A_KIND, builtin_samples
from ovbench.text.corpus import _python_manual
from tests import chats, tiny
from tests.results.factory import record


def row_of(excess, divergences, kinds=()):
    quality = Quality(
        perplexity=9, window_losses=[2 + more for more in excess], reference_losses=[2] * len(excess),
        window_divergences=divergences, window_kinds=kinds, text="t", text_sha256="t", window=101,
        allowed_increase=0.05, allowed_kl=math.log(1.05),
    )  # fmt: skip
    (row,) = make_rows([record("w4a8", quality=quality)])
    return row


def test_a_lucky_perplexity_does_not_hide_a_large_divergence():
    row = row_of([-0.007] * 4, [0.08, 0.09, 0.08, 0.09])
    assert (row.degraded, row.within_budget) == (True, False)
    assert why_not_within(row).startswith(
        "its KL divergence is 0.085 (0.076 to 0.094), and the limit is 0.049"
    )


def test_too_little_text_is_no_pass_and_says_how_much_would_tell():
    values = [0.02, 0.06, 0.03, 0.05]
    row = row_of([0.01] * 4, values)
    margin = stats.ttest_1samp(values, 0).confidence_interval().high - 0.04
    needed = 400 * (margin / (math.log(1.05) - 0.04)) ** 2
    assert (row.degraded, row.within_budget) == (False, None)
    assert checks_in(row)[1].size_needed == math.ceil(needed)
    assert f"About {round(needed, -2):,.0f} scored tokens would tell, where it has 400" in why_not_within(row)
    assert row_of([0.01] * 44, values * 11).within_budget is True
    assert row_of([0.0], [0.0]).within_budget is None


def test_the_worst_kind_of_text_decides():
    row = row_of([0.03, 0.03, 0.0, 0.0], [0.01, 0.01, 0.07, 0.07], ["prose", "prose", "code", "code"])
    assert (row.perplexity_increase, row.kl_divergence) == pytest.approx((math.expm1(0.03), 0.07))
    assert row.within_budget is False and "on code" in why_not_within(row)
    assert row.by_text["prose"]["kl_divergence"] == pytest.approx(0.01)


def test_the_intervals_of_flips_hold_their_truth():
    assert share_interval(7, 40) == pytest.approx(
        tuple(stats.binomtest(7, 40).proportion_ci(method="wilson"))
    )
    for total, lost, won in ((20, 0.05, 0.0), (100, 0.1, 0.04), (400, 0.02, 0.02)):
        draws = np.random.default_rng(0).multinomial(total, [lost, won, 1 - lost - won], 2000)
        bounds = np.array([paired_share_interval(down, up, total) for down, up, _ in draws])
        assert np.mean((bounds[:, 0] <= lost - won) & (lost - won <= bounds[:, 1])) > 0.94
    assert paired_share_interval(0, 0, 8)[1] > 0.25 > 0.02 > paired_share_interval(0, 0, 140)[1]


def test_the_gate_holds_the_divergence_to_the_perplexitys_budget_unless_it_has_its_own(chat_model):
    command = ("eval", "models/m/int8", "--data", "text.txt", *chats.flags(chats.SCORING))
    assert "KL divergence is" in tiny.cli(*command, "--max-kl", "0", cwd=chat_model, expect=1).stderr
    for flags, limit in (((), math.log(1.5)), (("--max-kl", "0.2"), 0.2)):
        done = tiny.cli(
            *command, "--max-perplexity-increase", "50%", *flags, "--format", "json", cwd=chat_model
        )
        assert f'"limit": {limit}' in done.stdout and "came from the results" in done.stderr
    for flags in (("--max-kl", "1", "--no-reference"), ("--max-task-drop", "2%"), ("--answers", "a.txt")):
        assert flags[0] in tiny.cli(*command, *flags, cwd=chat_model, expect=2).stderr


@pytest.mark.parametrize(
    ("old", "new"), [("{{ m.role }}: ", "### "), ("<|end|>", ""), ("%}assistant: {%", "%}user: {%")]
)
def test_a_broken_template_does_not_pass(chat_model, old, new):
    budget = {"data": "chats.jsonl", "max_kl": 1e-4}
    assert ovbench.evaluate("models/m/fp32", **budget)[0]["within_budget"] is True
    tiny.edit("models/m/fp32/chat_template.jinja", old, new)
    (row,) = ovbench.evaluate("models/m/fp32", **budget)
    assert not row["within_budget"] and "other tokens than its source's" in row["notes"]


def test_the_built_in_text_has_three_kinds_and_nothing_of_the_calibration(chat_model):
    samples = builtin_samples()
    assert {kind: len(found) for kind, found in samples.items()} == dict.fromkeys(
        ("prose", "chat", "code"), SAMPLES_OF_A_KIND
    )
    whole = " ".join(sample.scored for kind in ("prose", "code") for sample in samples[kind])
    assert overlap.share_in(overlap.sketch(_python_manual("calibration").content), whole) == 0
    (row,) = ovbench.evaluate("models/m/int8", data="builtin", windows=2, window=600)
    assert list(row["by_text"]) == ["prose", "chat", "code", "long code"]
    assert row["kl_divergence"] == max(part["kl_divergence"] for part in row["by_text"].values())
    tokenizer, rises = tiny.tokenizer_of(Path("m")), []
    for opening, scored in samples["code"][:2]:
        tokens = np.array([tokenizer.encode(opening + scored)[:600]])
        sides = (
            tiny.openvino_logits(Path("models/m/int8/openvino_model.xml"), tokens, tokens.size),
            tiny.torch_logits(Path("m"), tokens),
        )
        ours, theirs = (special.log_softmax(side[0], -1)[len(opening) - 1 : -1] for side in sides)
        rises += list((np.exp(theirs) * (theirs - ours)).sum(-1))
    assert row["by_text"]["code"]["kl_divergence"] == pytest.approx(np.mean(rises), rel=0.05)
