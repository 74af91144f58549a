"""A decision as its readers get it: in three formats, on paper and on a phone."""

import html
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from ovbench.decision.presentation import Facts, Presentation
from ovbench.decision.recommendation import recommend
from ovbench.decision.wording import Topic
from ovbench.reporting.budget_plot import _share_used
from ovbench.reporting.footnotes import doubts_about
from ovbench.reporting.layout import sections
from ovbench.results.budget import Budget, Check, budget_keys
from ovbench.results.fields import Row
from tests.browser import chromium, needs_browser, seen_in

BUSY = "The machine was busy."
# The tokens a second, and the increase in perplexity with its interval.
MEASURED = {
    ("w4a8-2of4", "sparse"): (3510, 1.11, 0.1),
    ("int4", "packed"): (2960, 0.053, 0.01),
    ("w4a8", "packed"): (2710, -0.005, 0.01),
    ("int8", "packed"): (2170, 0.006, 0.002),
    ("w8a8", "stock"): (1360, 0.007, 0.002),
    ("fp32", "stock"): (1000, 0, 0),
}


def presented():
    rows = []
    for (name, kernel), (speed, increase, margin) in MEASURED.items():
        gain, ends = speed / 1000, (increase - margin, increase + margin)
        shared = {
            "model": "some-long-model-1.7b-instruct", "variant": name, "kernel": kernel, "result": name,
            "workload": "generate", "context": 512, "baseline": "fp32", "paired": True, "verdict": "faster",
            "speedup": gain, "speedup_low": 0.97 * gain, "speedup_high": 1.03 * gain, "perplexity": 12.3,
            "perplexity_increase": increase, "kl_divergence": 0.031, "top_token_agreement": 0.91,
            "weight_bytes": 10**9, "peak_rss_mb": 1500, "degraded": increase > 0.05, "warnings": BUSY,
            "cost_per_million_tokens": 0.271, "schedule": "turns", "windows": 4,
            "text": "t", "text_sha256": "0" * 8,
        } | budget_keys([Check("perplexity", "", increase, *ends, 999, 0.05)])  # fmt: skip
        rows += [
            Row(phase=phase, latency_ms=work / speed, tokens_per_s=speed, **shared)
            for phase, work in (("prefill", 1e7), ("decode", 1e3))
        ]
    found = recommend(rows, Budget(0.05))
    found.statements.extend((Topic.DOUBT, doubt) for doubt in doubts_about(found.winner, rows))
    return Presentation(found, rows, "decode", Facts("ovbench export x", "ovbench recommend x", "Measured."))


def test_the_plot_shows_the_score_that_uses_most_of_its_limit():
    checks = [
        Check("perplexity", "", 0.045, 0.02, 0.07, 999, 0.05),
        Check("kl", "", 0.055, 0.05, 0.06, 999, 0.05),
    ]
    assert _share_used(Row(**budget_keys(checks))) == pytest.approx((1.1, 1.0, 1.4))


def test_all_formats_say_the_same_and_explain_their_terms():
    shown = presented()
    assert (
        shown.found.sentences[0]
        == "Deploy w4a8 (packed kernel), the 4-bit form of some-long-model-1.7b-instruct."
    )
    for name in ("table", "markdown", "html"):
        text = " ".join(html.unescape(shown.render(name)).replace("\\", "").split())
        assert all(sentence in text for sentence in shown.found.sentences), name
        assert text.count(BUSY) == 1 and text.index(BUSY) < text.index("To export it")
        assert "too far above" not in text and "int4 (packed kernel) is not known to be within" in text
        assert (
            "is no higher than" in text
            and "in the currency of --price" in text
            and "ovbench's own code" in text
        )
    assert "top 1" in shown.render("markdown") and "top 1" not in shown.render(
        "table"
    )  # It has no room there.
    assert "context: the tokens of the timed prompt" in shown.render("table")
    verdicts = re.findall(r"(?m)^\| (\S+).*? \| (\w+) \|", shown.render("markdown"))[1:]
    assert verdicts[0] == ("w4a8", "deploy") and verdicts[-2:] == [
        ("int4", "unclear"),
        ("w4a8-2of4", "rejected"),
    ]


@pytest.mark.parametrize(
    ("speed", "said"),
    [(1355, "1,355 tokens a second, so the winner is 2.00 times as fast."), (2700, "2,700 tokens a second."),
     (4000, "4,000 tokens a second.")],
)  # fmt: skip
def test_the_gain_over_llama_cpp_is_said_only_where_it_is_measurable(speed, said):
    rows = presented().measured
    rejected = next(row for row in rows if (row.variant, row.phase) == ("w4a8-2of4", "decode"))
    gains = {"speedup": speed / 1000, "speedup_low": speed / 1030, "speedup_high": speed / 970}
    rival = replace(rejected, variant="Q4_0", kernel="stock", engine="llama.cpp", result="Q4_0", **gains)
    assert f"In llama.cpp, Q4_0 writes {said}" in recommend([*rows, rival], Budget(0.05)).sentences


def test_scores_beside_two_lengths_have_their_table_once():
    counts = {
        "answers": 10,
        "same_answers": 7,
        "looping_answers": 0,
        "unended_answers": 0,
        "broken_json_answers": 0,
    }
    rows = [replace(row, context=context, **counts) for context in (64, 512) for row in presented().measured]
    headings = [table.heading for table in sections(rows)]
    assert len(headings) == 3 and sum("answers" in heading for heading in headings) == 1


@pytest.fixture
def page(tmp_path):
    (path := tmp_path / "page.html").write_text(presented().render("html"))
    return path


@needs_browser
def test_a_phone_shows_the_main_columns_and_the_plot_labels_its_points(page):
    script = """const edge = page.documentElement.clientWidth, box = (part) => part.getBoundingClientRect();
        const labels = [...page.querySelector("svg").querySelectorAll("text")].filter((text) => /^[a-z]\\w*\\d/.test(text.textContent));
        const covers = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
        return {
          title: page.title, winner: page.querySelector(".winner").cells[0].textContent,
          columns: [...page.querySelector("table").tHead.rows[0].cells].filter((cell) => box(cell).right <= edge).map((cell) => cell.textContent),
          labels: labels.map((text) => text.textContent),
          covered: labels.filter((a) => labels.some((b) => a != b && covers(box(a), box(b)))).length,
          overflow: page.documentElement.scrollWidth - edge}"""  # noqa: E501
    seen = seen_in(page, 390, script)
    assert seen["columns"][:4] == ["variant", "verdict", "tokens/s", "perplexity"]
    assert (seen["winner"], seen["overflow"], seen["covered"]) == ("w4a8 packed", 0, 0)
    assert len(seen["labels"]) == len(MEASURED) and "w4a8 packed:" in seen["labels"]
    assert re.search(r">w4a8 packed:</text>\s*<text[^>]*>deploy</text>", page.read_text())
    assert "4-bit form of some-long-model" in seen["title"]


@needs_browser
@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs Poppler")
def test_a4_keeps_every_column(page):
    page.write_text(page.read_text().replace("</style>", "@page { size: A4; }</style>", 1))
    chromium(page, f"--print-to-pdf={page.with_suffix('.pdf')}")
    printed = subprocess.check_output(["pdftotext", "-layout", page.with_suffix(".pdf"), "-"], text=True)
    line = next(line for line in printed.splitlines() if re.search(r"deploy +2,710", line))
    assert all(figure in line.split() for figure in ("-0.5%", "0.031", "3,690", "0.271", "1.5", "91%"))
