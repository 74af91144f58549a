import csv
import io

from ovbench.reporting.formats import renderer
from ovbench.results.rows import make_rows
from ovbench.results.schema import Gpu, Note
from tests.results.factory import MACHINE, generated, scored, timed

HOSTILE = "=1+1|<b>[red]\x1b[2J"


def render(name, *records):
    return renderer(name)(make_rows([timed("fp32", [40, 44]), *records]))


def test_names_stay_text():
    odd = timed(HOSTILE, [20, 21])
    assert "=1+1|<b>[red] [2J" in render("table", odd)
    assert r"| =1+1\|&lt;b&gt;\[red\] \[2J |" in render("markdown", odd)
    row = list(csv.DictReader(io.StringIO(render("csv", odd))))[1]
    assert (row["variant"][:5], row["latency_ms"], row["perplexity"]) == ("'=1+1", "20.5", "")


def test_a_setting_gets_a_column_only_when_it_varies():
    assert "threads" not in render("table", timed("w8a8", [20, 22]))
    table = render("table", timed("w8a8", [20, 22], threads=1))
    assert "threads" in next(line for line in table.splitlines() if line.startswith("variant"))
    assert "no speed-up" in table


def test_long_names_fold_within_100_columns():
    assert max(map(len, render("table", timed("w8a8-" * 30, [20, 22])).splitlines())) <= 100


def test_an_interval_around_one_is_no_verdict():
    assert "not resolved (0." in render("table", timed("w8a8", [38, 47]))


def test_cpu_against_gpu_names_both_machines():
    gpu = timed(
        "fp16", [2, 2], device="cuda", run="2", machine=MACHINE.model_copy(update={"cpu": "Far host"})
    )
    gpu.result.gpu = Gpu(name="Test GPU")
    cpu_row, gpu_row = make_rows([timed("fp32", [40, 40]), gpu])
    assert (cpu_row.gpu_ratio, gpu_row.gpu_ratio, gpu_row.speedup) == (20, None, None)
    assert "CPU against GPU: Test CPU, 2 CPUs, avx2, against fp16 on Test GPU (Far host" in render(
        "table", gpu
    )


def test_a_table_leads_with_the_finding_and_has_one_line_for_each_variant():
    records = [timed("fp32", [50, 51]), generated("fp32", [40, 40.4, 40.2])]
    records += [generated("w8a8-sparse70", [20, 20.4, 20.2], kernel="sparse"), scored("fp32", 20, "t", "1")]
    records.append(scored("w8a8-sparse70", 21, "t", "1"))
    records[-1].result.case = records[-1].result.case.model_copy(update={"kernel": "sparse"})
    records[-1].result.quality = records[-1].result.quality.model_copy(
        update={"window_divergences": [0.05] * 2, "window_agreements": [0.9] * 2}
    )
    records[1].result.notes = [Note(text=f"Caution {number}.") for number in range(5)]
    records[1].result.notes.insert(0, Note(text="PyTorch ran it.", kind="method"))
    rows = make_rows(records)
    opening, main, step, notes = renderer("table")(rows).split("\n\n")
    assert opening.startswith(
        "On m at a context of 512 tokens, w8a8-sparse70 (sparse kernel) decodes 1.99 times"
    ) and step.startswith("m: step")
    line = " ".join(main.splitlines()[-1].split())
    assert line == "w8a8-sparse70 sparse 1.99x ±2% 49.5 1.99x ±2% 1.0 MB 21.00 +5.0% 0.050 90%"
    assert max(map(len, main.splitlines())) <= 100 and "sparse | 404 |" in renderer("markdown")(rows)
    assert len(notes.splitlines()) == 4 and "--details shows 1 more note" in notes and "PyTorch" not in notes
    detailed = renderer("markdown", details=True)(rows)
    assert "Caution 4" in detailed and "in detail" in detailed and "- `step` copies" in detailed
