import json
import re

import pytest

import ovbench
from tests import tiny
from tests.browser import needs_browser, seen_in
from tests.results.factory import MACHINE, generated, scored

HOSTILE = "</td></script><img src=x onerror=alert(1)>$a^$"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    speeds = {"fp32": 1200, "w8a8": 90, HOSTILE: 600}
    records = [
        generated(name, [ms * context / 512, ms * context / 500], context)
        for name, ms in speeds.items()
        for context in (64, 512)
    ]
    records += [
        scored(name, perplexity, "t", "1") for name, perplexity in zip(speeds, (20, 20.4, 90), strict=True)
    ]
    records.append(
        generated("fp16", [2, 2], device="cuda", run="2", machine=MACHINE.model_copy(update={"cpu": "Far"}))
    )
    (root / "results").mkdir()
    for index, record in enumerate(records):
        record.result.script, record.result.executed.bytes_per_pass = "x", 10**8
        for measured in record.result.rounds:
            measured.bandwidth = 1e10
        (root / f"results/{index}.json").write_text(record.result.model_dump_json())
        (root / f"results/{index}.bash").write_text(f"echo '</pre>{index}'\n")
    return root


def report(folder, *flags, **expectations):
    return tiny.cli("report", *flags, cwd=folder, **expectations)


def test_filter_sort_and_price(folder):
    flags = (
        "--filter",
        "phase=decode",
        "--filter",
        "context>=100",
        "--filter",
        "variant=fp*,w8a8",
        "--sort",
        "-tokens_per_s",
    )
    rows = json.loads(
        report(folder, *flags, "--price", "far=3.6", "--price", "0.36", "--format", "json").stdout
    )
    assert [row["variant"] for row in rows] == ["fp16", "w8a8", "fp32"]
    assert [row["cost_per_million_tokens"] * row["tokens_per_s"] for row in rows] == pytest.approx(
        [1000, 100, 100]
    )
    assert "Did you mean 'context'" in report(folder, "--filter", "contxt=1", expect=2).stderr
    assert "is not an output of ovbench" in report(folder, "--output", "results/0.json", expect=2).stderr


def test_groups_and_pivots_name_what_differs(folder):
    table = report(
        folder, "--filter", "phase=decode", "--filter", "variant=fp*", "--group-by", "context"
    ).stdout
    assert re.search(r"context 512\nvariant +device +machine", table)
    flags = (
        "--filter",
        "variant=fp32,w8a8",
        "--pivot",
        "context",
        "--value",
        "latency_ms",
        "--format",
        "json",
    )
    lines = json.loads(report(folder, *flags).stdout)
    assert len(lines) == 4
    assert {"variant": "w8a8", "phase": "decode", "context 64": "11.4", "context 512": "91.1"} in lines


def test_reports_load_neither_torch_nor_openvino_and_save_plots(folder, tmp_path):
    for library in ("torch", "openvino"):
        (tmp_path / f"{library}.py").write_text("raise SystemExit(9)")
    page = report(
        folder, "--format", "html", "--plots", tmp_path / "plots", env={"PYTHONPATH": str(tmp_path)}
    ).stdout
    assert {path.stem[:-2] for path in (tmp_path / "plots").glob("*.png")} == {
        "speedup",
        "frontier",
        "context",
        "bandwidth",
        "gpu",
    }
    assert re.search(
        r"w8a8 decodes 13.33 times \([\d.]+ to [\d.]+\) as fast as fp32, at \+2.0% perplexity", page
    )
    assert "<img" not in page and "ovbench report results --format html" in page and "Measured on" in page
    assert not re.search(r'(src|href)="(?!#)', page)


@needs_browser
def test_the_page_sorts_links_keeps_names_as_text_and_fits_a_phone(folder, tmp_path):
    report(folder, "--output", tmp_path / "page.html")
    script = """const table = page.querySelector("table");
        const header = [...table.tHead.rows[0].cells].find((cell) => cell.textContent == "prefill ms");
        header.click(); header.click(); table.querySelector("a").click();
        return {
          sorted: [...table.tBodies[0].rows].map((row) => row.cells[header.cellIndex].textContent),
          names: [...table.tBodies[0].rows].map((row) => row.cells[0].textContent),
          script: page.querySelector("details[open] pre").textContent,
          titles: [...page.querySelectorAll("summary")].map((title) => title.textContent),
          overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth}"""
    seen = seen_in(tmp_path / "page.html", 360, script)
    assert len(set(seen["titles"])) == len(seen["titles"])
    assert seen["sorted"] == ["3,036", "1,518", "228"]
    assert HOSTILE in seen["names"]
    assert (seen["script"], seen["overflow"]) == ("echo '</pre>0'\n", 0)


def test_a_table_is_sorted_by_the_figure_that_it_shows(tmp_path):
    for name, token, prompt in (("a", 30, 1), ("b", 10, 2), ("c", 20, 3)):
        result = generated(name, [token]).result
        result.rounds[0].phases["prefill"].tokens_per_s = 1e4 / prompt
        (tmp_path / f"{name}.json").write_text(result.model_dump_json())
    text = ovbench.report(tmp_path, sort="-tokens_per_s")
    assert re.findall(r"(?m)^([abc]) ", text) == ["b", "c", "a"] and "at a context of 512 tokens" in text


@needs_browser
def test_many_models_share_a_table_with_a_filter_and_the_failed_are_named(tmp_path):
    for number in range(20):
        result = generated("fp16", [10], model=f"model-{number}", device="cuda").result
        result.rounds[0].peak_rss_mb, result.rounds[0].peak_gpu_reserved_mb = 1800, 21500
        result.status, result.reason = ("ok", None) if number < 5 else ("failed", "It broke.")
        (tmp_path / f"{number}.json").write_text(result.model_dump_json())
    page = ovbench.report(tmp_path, output=tmp_path / "page.html")
    assert "21.5 GB" in page and "1.8 GB" not in page and "20 models, of which 5 have results" in page
    script = """const input = page.querySelector("#filter");
        input.value = "model-17"; input.dispatchEvent(new Event("input", {bubbles: true}));
        return [...page.querySelectorAll("tbody tr")].filter((row) => row.offsetHeight)
            .map((row) => row.innerText)"""
    (line,) = seen_in(tmp_path / "page.html", 900, script)
    assert line.split()[:3] == ["model-17", "no", "result"]
