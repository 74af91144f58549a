"""The files of vllm bench serve, GuideLLM, llama-batched-bench and llama-perplexity."""

import json

import pytest
import yaml

from ovbench import InputError, load_results
from tests.results.factory import rendered
from tests.results.test_other_tools import read as read_rows

VLLM = {
    "backend": "openai", "model_id": "us/small", "num_prompts": 10, "request_rate": "inf",
    "max_concurrency": 2,
    "duration": 16.0, "completed": 8, "total_input_tokens": 800, "total_output_tokens": 160,
    "request_throughput": 0.5, "output_throughput": 10.0, "mean_ttft_ms": 1.0, "median_ttft_ms": 300.0,
    "p99_ttft_ms": 700.0, "median_tpot_ms": 90.0, "median_itl_ms": 1.0,
}  # fmt: skip
BATCHED = """\
llama_model_loader: loaded meta data with 9 key-value pairs and 9 tensors from m/small-Q8_0.gguf (version 3)
main: n_kv_max = 999, is_pp_shared = {shared}, n_gpu_layers = 0, n_threads = 2, n_threads_batch = 4
|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
|   100 |     10 |    2 |    220 |    0.500 |   400.00 |    0.400 |    50.00 |    0.900 |   244.44 |
"""
COMPARED = """\
Mean PPL(Q)                   :   8.400000 ±   0.050000
Mean PPL(base)                :   8.000000 ±   0.040000
Mean ln(PPL(Q)/PPL(base))     :   0.048790 ±   0.001000
Mean PPL(Q)/PPL(base)         :   1.050000 ±   0.001000
Mean PPL(Q)-PPL(base)         :   0.400000 ±   0.010000
Mean    KLD:   0.030000 ±   0.001000
Median  KLD:   0.010000
Same top p: 91.000 ± 0.200 %
"""


def read(folder, files, keys):
    found = read_rows(folder, files, keys)
    assert rendered("html", load_results(folder))
    return found


def test_vllm_gives_a_row_for_each_appended_run(tmp_path):
    embedding = {
        key: VLLM[key] for key in ("duration", "completed", "total_input_tokens", "request_throughput")
    }
    runs = [
        VLLM,
        VLLM | {"max_concurrency": None, "request_rate": 0.5, "median_e2el_ms": 2000},
        VLLM | {"max_concurrency": None, "request_rate": float("inf")},
        VLLM | {"completed": 0},
        embedding,
    ]
    keys = "status users rate failed_requests tokens_per_s ttft_ms tpot_ms latency_ms"
    keys += " prompt_tokens output_tokens"
    assert read(tmp_path, {"a.json": "\n".join(map(json.dumps, runs))}, keys) == [
        ("ok", 2, None, 2, 10, 300, 90, None, 100, 20),
        ("ok", None, 0.5, 2, 10, 300, 90, 2000, 100, 20),
        ("ok", None, None, 2, 10, 300, 90, None, 100, 20),
        ("failed", 2, None, 10, *[None] * 6),
        ("ok", None, None, 0, None, None, None, None, 100, None),
    ]


def untidily(report):
    """With numbers as text, and spaces at the ends of the lines."""
    return yaml.safe_dump(json.loads(json.dumps(report), parse_int=str, parse_float=str)).replace(
        "\n", "  \n"
    )


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump, untidily])
@pytest.mark.parametrize("is_old", [False, True])
def test_guidellm_gives_a_row_for_each_strategy(tmp_path, dump, is_old):
    def summary(value):
        return {"successful": {"mean": value, "median": 2 * value, "percentiles": {"p99": 3 * value}}}

    totals = {"request_totals": {"successful": 9, "errored": 1, "incomplete": 2}}
    metrics = {
        "output_tokens_per_second": summary(1) | {"total": {"mean": 40}},
        "request_latency": summary(2),
        "time_to_first_token_ms": summary(100),
        "time_per_output_token_ms": summary(99),
        "inter_token_latency_ms": summary(10),
    }

    def benchmark(**strategy):
        if is_old:
            parts = totals | {"args": {"strategy": strategy}, "worker": {"backend_model": "us/small"}}
        else:
            server = {"model": "us/small", "target": "http://me:secret@localhost"}
            parts = {"config": {"strategy": strategy, "backend": server}}
        return parts | {"type_": "generative_benchmark", "metrics": metrics | ({} if is_old else totals)}

    kinds = ({"type_": "synchronous"}, {"type_": "throughput"}, {"type_": "poisson", "rate": 2.5})
    report = {"benchmarks": [benchmark(**kind) for kind in (*kinds, {"type_": "concurrent", "streams": 4})]}
    keys = "users rate model requests tokens_per_s latency_ms ttft_ms ttft_p99_ms tpot_ms"
    assert read(tmp_path, {"a.txt": dump(report)}, keys) == [
        (*load, "small", 10, 40, 4000, 200, 300, 20)
        for load in ((1, None), (None, None), (None, 2.5), (4, None))
    ]


def test_batched_bench_in_both_forms_and_with_a_shared_prompt(tmp_path):
    line = '{"n_threads": 2, "pp": 100, "tg": 0, "pl": 2, "n_kv": 200, "speed_pp": 400.0, "speed_tg": -nan}'
    files = {
        "a.md": BATCHED.format(shared=0) + BATCHED.format(shared=1),
        "b-F16.jsonl": f"{line}\nperf: done",
    }
    assert read(tmp_path, files, "model variant phase batch threads latency_ms tokens_per_s") == [
        ("small", "Q8_0", "prefill", 2, 4, 500, 400),
        ("small", "Q8_0", "decode", 2, 2, 40, 50),
        ("small", "Q8_0", "prefill", 2, 4, 250, 400),
        ("small", "Q8_0", "decode", 2, 2, 40, 50),
        ("b", "F16", "prefill", 2, None, 500, 400),
    ]


def test_every_table_of_a_file_is_read_or_named(tmp_path, capsys):
    bench = "| model | test | t/s |\n|-|-|-|\n| small Q8_0 | tg8 | 5.00 ± 0.10 |\n"
    (tmp_path / "a.md").write_text(
        f"| card | watts |\n|:--|--:|\n| x | 9 |\n\n{bench}\n{BATCHED.format(shared=0)}"
    )
    assert [row["tokens_per_s"] for row in load_results(tmp_path)] == [5, 400, 50]
    said = " ".join(capsys.readouterr().err.split())
    assert "line 1: the table of card, watts" in said and said.count("gives no rows") == 1


@pytest.mark.parametrize("sign", ["±", "+/-", "Â±", "?", "\ufffd", "&plusmn;"])
def test_llama_perplexity_with_its_divergence(tmp_path, sign):
    keys = "variant perplexity reference_perplexity perplexity_increase kl_divergence top_token_agreement"
    files = {"small-Q4_0.log": COMPARED.replace("±", sign)}
    assert read(tmp_path, files, f"{keys} kl_divergence_high") == [
        ("Q4_0", 8.4, 8, 0.05, 0.03, 0.91, pytest.approx(0.03196))
    ]


def test_llama_perplexity_of_several_models_and_of_an_old_build(tmp_path):
    plain = "./llama-perplexity -m {}.gguf\nover 7 chunks, n_ctx=512\nFinal estimate: PPL = {} +/- 0.04\n"
    old = (
        "   9        6.1000       0.00000 ±    0.00100       0.02000 ±    0.00100    0.93000 ± 0.00200\n"
        "===== KL-divergence statistics\nAverage:   0.020000 ±  0.001000\n"
    )
    files = {"a.log": plain.format("s-F16", 6.5) + plain.format("s-Q2_K", 9.5), "b-Q5_0.log": old}
    assert read(tmp_path, files, "variant perplexity window kl_divergence top_token_agreement") == [
        ("F16", 6.5, 512, None, None),
        ("Q2_K", 9.5, 512, None, None),
        ("Q5_0", 6.1, None, 0.02, 0.93),
    ]


def test_guidellms_summary_names_the_file_to_give(tmp_path):
    (tmp_path / "a.csv").write_text("Run Info,Run Info\n")
    with pytest.raises(InputError, match="JSON report"):
        load_results(tmp_path)
