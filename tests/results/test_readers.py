import csv
import io
import json
import subprocess

import pytest

from ovbench import InputError, load_results
from ovbench.results.rows import make_rows
from tests import tiny
from tests.bench.test_run import TOOLS
from tests.results.factory import generated, rendered

SAMPLES = tiny.SHARED / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="needs other tools' published files")

LOG = """$ benchmark_app -m m/Tiny/int8/openvino_model.xml -data_shape input_ids[2,1],\
attention_mask[2,9],past_key_values.0.key[2,1,8,4]
[Step 1/11] Parsing and validating input arguments
[ INFO ]   INFERENCE_NUM_THREADS: 4
[Step 10/11] Measuring performance (Start inference asynchronously, 1 inference requests)
[ INFO ] Count:   900 iterations
[ INFO ] Duration: 500.00 ms
[ INFO ] Latency:
[ INFO ]    Median:  500.00 us
[ INFO ] Throughput: 3600.00 FPS
[Step 1/11] Parsing and validating input arguments
[ ERROR ] Exception from core.cpp:1:
std::bad_alloc
[Step 1/11] Parsing and validating input arguments
Count: 10 iterations
Duration: 100.00 ms
Latency:
    AVG: 9.50 ms
Throughput: 100.00 FPS
"""
OPTIMUM = {
    "config": {
        "name": "fp16",
        "backend": {"name": "pytorch", "model": "org/M-hf", "device": "cuda", "torch_dtype": "float16"},
        "scenario": {
            "input_shapes": {"batch_size": 1, "sequence_length": 512},
            "generate_kwargs": {"max_new_tokens": 4},
        },
        "environment": {"cpu": "Host", "gpu": ["Some GPU"]},
    },
    "report": {
        "prefill": {"latency": {"p50": 0.125, "mean": 0.25}, "throughput": {"value": 4, "unit": "samples/s"}},
        "decode": {
            "latency": {"p50": 0.006, "mean": 0.0075},
            "energy": {"total": 5e-06},
            "memory": {"max_reserved": 80.5},
        },
    },
}


def rows_of(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [{key: value for key, value in row.items() if key != "result"} for row in load_results(path)]


def test_a_log_of_several_runs_however_it_was_saved(tmp_path):
    step, failed, old = clean = rows_of(tmp_path / "a.log", LOG)
    keys = ("model", "variant", "phase", "latency_ms", "tokens_per_s", "fps", "context", "threads")
    assert tuple(map(step.get, keys)) == ("tiny", "int8", "step", 0.5, 4000, 3600, 9, 4)
    assert (failed["reason"], failed["cause"]) == ("std::bad_alloc", "out of memory")
    assert (old["latency_ms"], old["average_ms"], old["tokens_per_s"]) == (None, 9.5, None)
    from_ci = "".join(f"2026-01-02T03:04:05.678Z \x1b[32m{line}\x1b[0m\r\n" for line in LOG.splitlines())
    assert rows_of(tmp_path / "a.log", from_ci.encode("utf-16")) == clean


@pytest.mark.parametrize("flags", [[], ["-json_stats"]])
def test_todays_benchmark_app_reports_agree_with_its_log(tmp_path, flags):
    import openvino as ov

    source = ov.opset13.parameter([2, 8], ov.Type.i64, name="input_ids")
    ov.save_model(ov.Model([ov.opset13.add(source, source)], [source]), tmp_path / "m.xml")
    command = [
        TOOLS / "benchmark_app",
        "-m",
        "m.xml",
        "-niter",
        "20",
        "-hint",
        "latency",
        "-report_type",
        "no_counters",
        *flags,
    ]
    (tmp_path / "a.log").write_bytes(
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout
    )
    log, report = load_results(tmp_path)
    assert (report["count"], report["fps"], report["model"]) == (20, log["fps"], "m")
    assert report["latency_ms"] == pytest.approx(log["latency_ms"], abs=0.011)
    assert log["tokens_per_s"] == pytest.approx(16_000 / log["latency_ms"])


@needs_samples
def test_published_logs():
    ours = {"median_ms": "latency_ms", "throughput_fps": "fps", "version": "tool_version"}
    for expected in csv.DictReader((SAMPLES / "benchmark_app/expected.csv").read_text().splitlines()):
        (row,) = load_results(SAMPLES / "benchmark_app" / expected.pop("file"))
        for key, text in expected.items():
            assert row[ours.get(key, key)] == ((text if key == "version" else float(text)) if text else None)
        assert (row["status"] == "ok", row["tokens_per_s"]) == (bool(expected["count"]), None)
    (row,) = load_results(SAMPLES / "benchmark_app/py_2022.3_pcseq_fragment.log")
    assert [group["latency_ms"] for group in row["shape_groups"]] == [118.08, 207.25, 384.16]


def test_optimum_json_in_our_definitions_gives_a_gpu_to_compare_with(tmp_path):
    prefill, decode = rows_of(tmp_path / "benchmark.json", json.dumps(OPTIMUM))
    assert (prefill["latency_ms"], prefill["tokens_per_s"]) == (125, 4096)
    assert [decode[key] for key in ("latency_ms", "tokens_per_s", "joules_per_token")] == pytest.approx(
        [2, 400, 6]
    )
    (tmp_path / "ours.json").write_text(generated("w8a8", [10]).result.model_dump_json())
    ours = next(row for row in load_results(tmp_path) if (row["tool"], row["phase"]) == ("ovbench", "decode"))
    assert (ours["gpu_ratio"], "Some GPU" in ours["gpu_reference"]) == (pytest.approx(4), True)


def test_optimum_csv_comes_back_from_ours_and_from_a_spreadsheet(tmp_path):
    rows = [
        row.flat() for row in make_rows([generated("w8a8", [12.5]), generated("int4", [], status="failed")])
    ]
    text = rendered("optimum-csv", rows)
    back = rows_of(tmp_path / "a.csv", text)
    keys = ("variant", "phase", "status", "latency_ms", "tokens_per_s")
    assert [[row[key] for key in keys] for row in back] == [
        pytest.approx([row[key] for key in keys]) for row in rows
    ]
    header, *lines = csv.reader(io.StringIO(text))
    saved = io.StringIO()
    local = [[cell.replace(".", ",") if cell[:1].isdigit() else cell for cell in line] for line in lines]
    csv.writer(saved, delimiter=";").writerows(
        [["Results"], [], header, local[0], [""] * len(header), local[1]]
    )
    assert rows_of(tmp_path / "a.csv", saved.getvalue().encode("utf-8-sig")) == back
    with pytest.raises(InputError, match="ambiguous"):
        rows_of(tmp_path / "a.csv", text.replace("0.25,", '"1,250",'))


@needs_samples
def test_llm_perf():
    csv.field_size_limit(1 << 26)
    with (SAMPLES / "llm_perf_a10g_awq.csv").open(newline="") as file:
        theirs = list(csv.DictReader(file))
    rows = load_results(SAMPLES / "llm_perf_a10g_awq.csv")
    decoding = [row["tokens_per_s"] for row in rows if row["phase"] == "decode"]
    assert decoding == pytest.approx(
        [float(row["report.decode.throughput.value"]) for row in theirs if not row["report.traceback"]]
    )
    failures = [row for row in rows if row["status"] == "failed"]
    assert len(failures) == len(theirs) - len(decoding)
    assert {"out of memory", "no access", "missing package"} <= {row["cause"] for row in failures}
    assert all(len(row["reason"].splitlines()) == 1 for row in failures)
    assert "Cases without a result" in rendered("table", rows)


def test_llama_bench_and_lm_eval(tmp_path):
    test = {
        "model_filename": "m/Llama-2-7b.Q4_K_M.gguf",
        "model_type": "llama 7B Q4_K - Medium",
        "cpu_info": "MKL, A CPU",
        "n_threads": 2,
    }
    tests = [
        test | {"n_prompt": 512, "n_gen": 0, "avg_ts": 25.6, "avg_ns": 2e10},
        test
        | {
            "n_prompt": 0,
            "n_gen": 128,
            "n_depth": 512,
            "avg_ts": 2.0,
            "avg_ns": 1,
            "samples_ns": [64e9, 63e9, 70e9],
        },
    ]
    keys = ("model", "variant", "phase", "context", "latency_ms")
    assert [
        tuple(map(row.get, keys)) for row in rows_of(tmp_path / "a.json", json.dumps(tests, indent=1))
    ] == [("llama-2-7b", "Q4_K_M", "prefill", 512, 20_000), ("llama-2-7b", "Q4_K_M", "decode", 512, 500)]
    table = tiny.cli("report", "a.json", cwd=tmp_path).stdout
    assert "Machine: A CPU." in table
    assert "in detail" not in table
    outcome = {
        "results": {
            "all": {"alias": "all"},
            "arc": {"acc,none": 0.5, "acc_stderr,none": "N/A"},
            "mmlu": {"acc,none": 0.3},
            "law": {"acc,none": 0.1},
        },
        "group_subtasks": {"all": ["arc", "mmlu"], "mmlu": ["law"]},
        "config": {"model": "hf", "model_args": "pretrained=org/M,dtype=auto"},
    }
    scores = rows_of(tmp_path / "b.json", json.dumps(outcome))
    assert [(row["model"], row["task"], row["score"], row["score_error"]) for row in scores] == [
        ("m", "arc", 0.5, None),
        ("m", "mmlu", 0.3, None),
    ]


def test_bad_files_are_named_and_do_not_sink_the_report(tmp_path, capsys):
    (tmp_path / "good.log").write_text(LOG)
    (tmp_path / "deep.json").write_text("[" * 100_000)
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    (tmp_path / "partial.json").write_text('[{"avg_ts": 1, "n_prompt": 1, "n_gen": 0}]')
    with (tmp_path / "huge.log").open("w") as file:
        file.write("text\n" * 20)
        file.truncate(300 << 20)
    assert len(load_results(tmp_path)) == 3
    messages = capsys.readouterr().err
    assert all(
        text in messages
        for text in ("deep.json is nested", "other.csv is not", "partial.json lacks", "huge.log has 315 MB")
    )


@pytest.mark.parametrize(
    "content",
    [
        "// The fan was off.\n{result}",
        '"note": "the fan was off",\n{result}',
        "log = {escaped}",
        "We saw Throughput: 12.5 FPS last week.\nThroughput: 12.5 FPS",
        '{{"results": [1, 2], "config": {{}}}}',
        '{{"results": {{"accuracy": 1}}, "config": {{}}}}',
        '{{"report": "monthly"}}',
        '{{"traceback": "none"}}',
        '{{"avg_ts": 3}}',
        '{{"execution_results": {{}}}}',
    ],
)
def test_no_reader_claims_what_only_resembles_its_format(tmp_path, content):
    record = generated("fp32", [4])
    record.result.rounds[0].log = LOG
    result = record.result.model_dump_json(indent=1)
    (tmp_path / "noted.json").write_text(content.format(result=result, escaped=json.dumps(LOG)))
    with pytest.raises(InputError, match=r"noted.json (holds an ovbench result|is not a result)"):
        load_results(tmp_path)
