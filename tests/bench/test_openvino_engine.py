import json
import shutil
import subprocess

import numpy as np
import pytest

import ovbench
from ovbench.engines.looping import random_prompt
from tests import tiny
from tests.bench.test_run import QUICK, TOOLS, result_of, run_script

LOOP = {"engine": "openvino", "workload": "generate", "kv_dtype": "f32"} | QUICK


def test_greedy_tokens_are_pytorchs_and_the_row_holds_its_samples(copy):
    settings = LOOP | {"workload": "step,generate", "batch": 2, "new_tokens": 12}
    step, prefill, decode = ovbench.run(copy.model / "fp32", results=copy.root / "results", **settings)
    (measured,) = result_of(decode)["rounds"]
    assert measured["tokens"] == tiny.greedy_tokens(
        copy.checkpoint, random_prompt(tiny.VOCABULARY, 2, 24), 12
    )
    steps = measured["phases"]["decode"]["latencies_ms"]
    assert len(steps) >= 10  # A whole generation, but for the pass that sized the turns.
    assert [decode[f"p{rank}_ms"] for rank in (50, 90, 99)] == pytest.approx(
        np.percentile(steps, [50, 90, 99])
    )
    assert decode["ttft_ms"] == prefill["latency_ms"]
    assert min(decode["load_ms"], decode["compile_ms"], decode["peak_rss_mb"], step["latency_ms"]) > 0
    weights = 2 * 96 * (2 * 96 + 2 * 48 + 3 * 136) + 96 * tiny.VOCABULARY
    cache = 2 * 2 * 48 * 2 * (24 + 6)
    read = 4 * (weights + cache) / (decode["latency_ms"] / 1000)
    assert decode["bandwidth_share"] == pytest.approx(read / (decode["bandwidth_gb_s"] * 1e9))


def test_both_kernels_and_a_quantized_cache(copy):
    rows = ovbench.run(
        copy.model / "w8a8-sparse70", results=copy.root / "results", **LOOP | {"kv_dtype": "u8"}
    )
    assert [(row["kernel"], row["kv_dtype"], row["int8_share"] > 0.7) for row in rows[1::2]] == [
        ("stock", "u8", True),
        ("sparse", "u8", True),
    ]
    subprocess.run([TOOLS / "shellcheck", rows[-1]["script"]], check=True)
    done = run_script(rows[-1]["script"])
    _, middle, _ = sorted(json.loads(done.stdout)["phases"]["decode"]["latencies_ms"])
    assert f"{middle:.2f} ms, stored {rows[-1]['latency_ms']:.2f}" in done.stderr.splitlines()[-1]


def test_a_hybrid_decodes_on_the_cache_of_its_first_variant(copy):
    shutil.copytree(copy.model / "fp32", copy.model / "twin", symlinks=True)
    settings = LOOP | {"engine": "openvino,genai", "new_tokens": 12}
    rows = ovbench.run(copy.model, recipe="fp32_twin,fp32_w8a8", results=copy.root / "results", **settings)
    twin, mixed = (row for row in rows if row["phase"] == "decode")
    expected = tiny.greedy_tokens(copy.checkpoint, random_prompt(tiny.VOCABULARY, 1, 24), 12)
    assert result_of(twin)["rounds"][0]["tokens"] == expected
    assert (mixed["variant"], mixed["int8_share"] > 0.7, mixed["handover_ms"] > 0) == (
        "fp32_w8a8",
        True,
        True,
    )
    assert {row["status"] for row in rows if row["engine"] == "genai"} == {"skipped"}


def test_profile_splits_a_token_into_its_parts(copy):
    flags = ("models/tiny/w8a8-sparse70", "--context", 100, "--new-tokens", 20)
    rows = json.loads(tiny.cli("profile", *flags, "--format", "json", cwd=copy.root).stdout)
    for kernel in ("stock", "sparse"):
        shares = {
            row["part"]: row["share"] for row in rows if (row["kernel"], row["phase"]) == (kernel, "decode")
        }
        assert list(shares) == ["linear layers", "attention", "head", "the rest"]
        assert min(shares.values()) > 0
        assert sum(shares.values()) == pytest.approx(1)
    assert "decode ms, stock" in tiny.cli("profile", *flags, "--kernel", "stock", cwd=copy.root).stdout
