import csv
import io
import json

import pytest

from ovbench import InputError, load_results
from ovbench.results.schema import CASE_KEYS
from tests.results.factory import rendered

TEST = {
    "build_commit": "0a1b2c3", "cpu_info": "Some CPU", "gpu_info": "Some GPU", "backends": "CPU",
    "model_filename": "m/small-Q4_0.gguf", "model_type": "llama 1B Q4_0", "model_size": 5_000_000,
    "n_threads": 4,
    "type_k": "f16", "n_gpu_layers": 99, "flash_attn": False, "n_prompt": 0, "n_gen": 100, "n_depth": 0,
    "avg_ns": 4_000_000_000, "avg_ts": 25.0,
}  # fmt: skip
START = "load_backend: loaded CPU backend\nggml_vulkan: 0 = Some GPU | uma: 0 | fp16: 1\n"


def read(folder, files, keys, **options):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    rows = load_results(folder, **options)
    cases = {tuple(row[key] for key in (*CASE_KEYS, "phase", "task", "metric")) for row in rows}
    assert len(cases) == len(rows) and rendered("table", rows) and rendered("json", rows)
    return [tuple(row[key] for key in keys.split()) for row in rows]


def as_csv(*records, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), records[0], **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_sql(test):
    values = ", ".join(f"'{value}'" for value in test.values())
    insert = f"INSERT INTO llama_bench ({', '.join(test)}) VALUES ({values});"
    return f"CREATE TABLE t (\n  avg_ts REAL\n);\n{insert}\n"


@pytest.mark.parametrize(
    "content",
    [
        START + json.dumps([TEST], indent=2) + "\ndone\n",
        START + json.dumps(TEST),
        "[\n" + json.dumps(TEST) + ",\nggml: out of memory\n",
        START + as_csv(TEST | {"flash_attn": 0}, quoting=csv.QUOTE_ALL),
        as_csv(TEST | {"avg_ts": "25,0"}, delimiter=";"),
        as_csv(TEST, {"build_commit": "Total", "n_gen": 100, "avg_ts": 25.0}, {}),
        START + as_sql(TEST | {"flash_attn": 0}),
    ],
)
def test_llama_bench_reads_alike_in_every_format(tmp_path, content):
    keys = "model variant device threads attention phase new_tokens latency_ms tokens_per_s weight_bytes"
    assert read(tmp_path, {"a.txt": content}, keys) == [
        ("small", "Q4_0", "cpu", 4, None, "decode", 100, 40, 25, 5e6)
    ]


def test_a_llama_bench_row_that_is_cut_off_is_not_passed_over(tmp_path):
    whole = as_csv({"build_commit": "0a1b2c3", "build_number": 1} | TEST)
    with pytest.raises(InputError, match="a row of 17 cells"):
        read(tmp_path, {"a.csv": whole + "0a1b2c3,1,Some CPU"}, "")


def test_llama_benchs_table(tmp_path):
    table = """| model | size | params | backend | threads | fa | test | t/s |
| --- | --: | --: | --- | --: | -: | --: | --: |
| llama 3B Q4_K - Medium | 1.50 GiB | 3.21 B | CPU | 6 | 1 | pp512 | 128.00 ± 0.30 |
| llama 3B Q4_K - Medium | 1.50 GiB | 3.21 B | CPU | 6 | 1 | tg 64 @ d2048 | 20.00 ± 0.30 |
| llama 3B all F32 | 512.00 MiB | 3.21 B | Metal,BLAS | 6 | 0 | pp16+tg4 | 10.00 ± 0.30 |

build: 0a1b2c3 (1)"""
    keys = "variant device attention phase context latency_ms weight_bytes tool_version"
    assert read(tmp_path, {"a.md": START + table}, keys) == [
        ("Q4_K_M", "cpu", "flash", "prefill", 512, 4000, 3 << 29, "0a1b2c3"),
        ("Q4_K_M", "cpu", "flash", "decode", 2048, 50, 3 << 29, "0a1b2c3"),
        ("F32", "metal", None, "mixed", 16, 2000, 1 << 29, "0a1b2c3"),
    ]


def test_a_gpu_back_end_counts_only_with_layers_on_it(tmp_path):
    changes = [
        {"backends": "BLAS,MTL"},
        {"backends": "BLAS,MTL", "n_gpu_layers": 0},
        {"backends": "ROCm,RPC"},
        {"backends": "", "cuda": True},
    ]
    found = read(tmp_path, {"a.json": [TEST | change for change in changes]}, "device gpu")
    assert found == [("metal", "Some GPU"), ("cpu", None), ("rocm", "Some GPU"), ("cuda", "Some GPU")]


def test_prompts_at_a_depth_are_cases_of_their_own(tmp_path):
    tests = [
        TEST | {"n_gen": 0, "n_prompt": prompt, "n_depth": depth}
        for prompt, depth in ((32, 0), (32, 64), (64, 32))
    ]
    found = read(tmp_path, {"a.json": tests}, "phase context extra_args")
    assert found == [("prefill", 32, None), ("prefill", 32, "n_depth=64"), ("prefill", 64, "n_depth=32")]


@pytest.mark.parametrize(
    "other", [{"n_gpu_layers": 8}, {"flash_attn": True}, {"type_k": "q8_0"}, {"build_commit": "f"}]
)
def test_rows_pair_only_when_all_their_settings_agree(tmp_path, other):
    wide = TEST | {"model_filename": "small-F16.gguf", "model_type": "llama 1B F16"}
    tests = [
        wide | {"avg_ts": 40},
        wide | other | {"avg_ts": 20},
        TEST | {"avg_ts": 80},
        TEST | other | {"avg_ts": 40},
    ]
    found = read(tmp_path, {"a.json": [*tests, TEST | {"n_batch": 7}]}, "speedup", baseline="F16")
    assert found == [(1,), (1,), (2,), (2,), (None,)]


def test_one_measurement_made_twice_stays_two(tmp_path):
    found = read(tmp_path, {"a.json": [TEST, TEST], "b.json": [TEST]}, "extra_args")
    assert found == [("file=a.json repeat=1",), ("file=a.json repeat=2",), ("file=b.json",)]


def llm_bench_log(iterations=True, averages=True):
    lines = ["Model path=models/small/int4, openvino runtime version: 2025.1.0-1"]
    for step, first, later in (("warm-up", 900, 80), (1, 90, 24), (2, 110, 26))[: 3 * iterations]:
        lines += [
            f"[{step}][P0] Input token size: 40, Output size: 16, Infer count: 8, Latency: 33.00 ms/2tokens",
            f"[{step}][P0] First token latency: {first}.00 ms/2tokens, "
            f"other tokens latency: {later}.00 ms/2tokens",
            f"[{step}][P0] First infer latency: 1.00 ms/infer, other infers latency: 1.00 ms/infer",
        ]
    average = "[Average] P[0] Input token size: 40, 1st token latency: 100.00 ms/2tokens, "
    average += "2nd token latency: 25.00 ms/2tokens"
    return "".join(f"[ INFO ] {line}\n" for line in [*lines, *[average] * averages])


ITERATIONS = [
    {"iteration": step, "input_size": 40, "output_size": 16, "prompt_idx": 0, "first": first, "later": later}
    for step, first, later in ((0, 900, 80), (1, 90, 24), (2, 110, 26), ("avg", 100, 25), ("mini", 90, 24))
]
RUN = {"model": "small", "precision": "int4", "batch_size": 2, "device": "CPU"}


@pytest.mark.parametrize(
    "content",
    [
        llm_bench_log(),
        llm_bench_log(averages=False),
        llm_bench_log(iterations=False),
        llm_bench_log(averages=False).replace("[P0]", ""),
        llm_bench_log(iterations=False)
        .replace("P[0]", "Prompt[0]")
        .replace("token latency", "token lantency"),
        as_csv(
            *(
                RUN
                | iteration
                | {"1st_latency(ms)": iteration["first"], "2nd_avg_latency(ms)": iteration["later"]}
                for iteration in ITERATIONS
            )
        ),
        {
            "metadata": RUN,
            "perfdata": {
                "results": [
                    iteration
                    | {"first_latency": iteration["first"], "second_avg_latency": iteration["later"]}
                    for iteration in ITERATIONS[:3]
                ]
            },
        },
    ],
)
def test_llm_bench_without_its_warm_up(tmp_path, content):
    assert read(
        tmp_path, {"a.log": content}, "model variant batch context phase latency_ms tokens_per_s"
    ) == [
        ("small", "int4", 2, 20, "prefill", 100, 400),
        ("small", "int4", 2, 20, "decode", 25, 80),
    ]


def test_lm_eval_before_filters(tmp_path):
    scores = {
        "piqa": {"acc": 0.7, "acc_stderr": 0.02, "acc_norm": 0.75, "acc_norm_stderr": 0.03},
        "text": {"ppl": 9},
    }
    files = {
        f"{name}.json": {
            "results": scores,
            "config": {"model_args": f"pretrained=a/small{more}", "num_fewshot": 5},
        }
        for name, more in (("a", ""), ("b", ",load_in_8bit=True"))
    }
    found = read(tmp_path, files, "model metric score score_error task_settings extra_args")
    assert [row[1:4] for row in found[:3]] == [("acc", 0.7, 0.02), ("acc_norm", 0.75, 0.03), ("ppl", 9, None)]
    assert found[3] == ("small", "acc", 0.7, 0.02, "5-shot, limit none", "load_in_8bit=True")


def test_optimum_benchmark_of_2023_has_its_prefill_within_generate(tmp_path):
    table = ",forward.latency(s),generate.latency(s),generate.throughput(tokens/s)\n0,0.25,1.25,81.6\n"
    with pytest.raises(InputError, match=r"hydra_config\.yaml"):
        read(tmp_path, {"inference_results.csv": table}, "")
    config = """benchmark:
  input_shapes: {batch_size: 2, sequence_length: 64}
  new_tokens: 51
  generate_kwargs: {max_new_tokens: '${benchmark.new_tokens}'}
experiment_name: half
model: a/small
device: cuda
environment: {gpus: [Some GPU]}"""
    assert read(tmp_path, {"hydra_config.yaml": config}, "model variant gpu latency_ms tokens_per_s") == [
        ("small", "half", "Some GPU", 250, 512),
        ("small", "half", "Some GPU", 20, 100),
    ]


def test_benchmark_app_runs_without_labels_are_told_apart(tmp_path):
    log = "[Step 1/11] Parsing arguments\nCount: 10 iterations\nThroughput: 5.00 FPS\n"
    report = (
        "Command line parameters\nm;int8/openvino_model.xml\nshape;[1,{}]\nExecution results\nthroughput;5\n"
    )
    files = {f"{name}/a.log": log for name in ("first", "second")}
    files |= {
        f"{size}.log": f"$ benchmark_app -m fp16/openvino_model.xml -shape [1,{size}]\n{log}"
        for size in (1, 2)
    }
    files |= {f"{size}.csv": report.format(size) for size in (3, 4)}
    assert read(tmp_path, files, "variant data_shape extra_args") == [
        *((name, f"[1,{size}]", None) for size, name in enumerate(["fp16"] * 2 + ["int8"] * 2, 1)),
        ("first", None, None),
        ("second", None, None),
    ]


def test_a_file_that_gives_no_row_is_named(tmp_path, capsys):
    files = {
        "a.json": [TEST],
        "empty.json": {"results": {}, "config": {}},
        "alone.json": {"backend": {}, "launcher": {}},
    }
    assert len(read(tmp_path, files, "")) == 1
    assert capsys.readouterr().err.count("holds no measurement") == 2
