import json
from pathlib import Path

import pytest

import ovbench
from ovbench.bench.probe import scaling
from ovbench.bench.probe.scaling import Measured, Work, scaled
from ovbench.bench.probe.shape import probe_context, probe_source
from ovbench.models.cards import builtin_cards
from ovbench.models.sizes import Sizes
from ovbench.models.source import resolve_source
from ovbench.results.schema import Case
from tests import tiny

SEVENTY_B = {
    "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
    "num_key_value_heads": 8, "vocab_size": 128256, "pad_token_id": 128004, "model_type": "llama",
}  # fmt: skip


@pytest.mark.parametrize("card", [*builtin_cards(), "big.yaml"])
def test_a_probe_is_small_and_keeps_its_models_proportions(card, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("big.yaml").write_text(json.dumps({"config": SEVENTY_B}))
    source = resolve_source(card, synthetic=True)
    config = probe_source(source).config
    full, small = Sizes.of(source.config), Sizes.of(config)
    assert small.block_weights <= 2.7e8 and small.active_weights >= min(full.active_weights, 9e7)
    assert small.embedding_weights / small.token_weights == pytest.approx(
        full.embedding_weights / full.token_weights, abs=0.01
    )
    caching = full.layers - source.config.get("num_kv_shared_layers", 0)
    assert small.cached_values * caching * full.width <= 2 * full.cached_values * small.layers * small.width
    assert (config.get("pad_token_id") or 0) < config["vocab_size"]
    assert 16 <= probe_context(config, source.config, 2048, 1) <= 1024


def test_the_weights_scale_and_the_overhead_does_not(monkeypatch):
    monkeypatch.setattr(scaling, "seconds_for", lambda products=0, steps=0: steps * 1e-7)
    monkeypatch.setattr(scaling, "bytes_a_second", lambda: 1e30)
    case = Case(model="m", variant="v", engine="genai").with_work(
        {"workload": "generate", "batch": 1, "context": 100, "new_tokens": 8}
    )
    probe = Work(SEVENTY_B | {"num_hidden_layers": 2, "vocab_size": 3200}, case)
    full = Work(SEVENTY_B | {"vocab_size": 128000}, case.updated(context=200))
    fixed, whole = probe.rest_of_token(), full.rest_of_token()
    found = scaled(Measured(1 + fixed, 0.01 + fixed, 10**9, 5e8 + probe.memory(10**9)), probe, full)
    assert whole < 30 * fixed and 1 / found["estimated_tokens_per_s"] == pytest.approx(0.4 + whole)
    assert found["estimated_ttft_ms"] == pytest.approx(1000 * (80 + whole))
    assert found["estimated_disk_mb"] == pytest.approx(40_000)
    assert found["estimated_memory_mb"] == pytest.approx((5e8 + full.memory(4e10)) / 1e6)


def test_experts_and_the_rest_scale_apart():
    config = resolve_source("qwen3-30b-a3b", synthetic=True)
    case = Case(model="m", variant="v", engine="genai").with_work(
        {"workload": "generate", "batch": 1, "context": 64, "new_tokens": 8}
    )
    probe, full = Work(probe_source(config).config, case), Work(config.config, case)
    experts = 2 * 16 * 3 * 2048 * 768  # At half a byte each, where all else takes one.
    found = scaled(Measured(1, 0.01, probe.sizes.weights - experts // 2, 1e9, experts / 2), probe, full)
    assert 1e6 * found["estimated_disk_mb"] == pytest.approx(full.sizes.weights - 48 * 64 * 3 * 2048 * 768)


@pytest.mark.slow
def test_a_dry_run_builds_nothing_marks_its_estimates_and_says_what_does_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("ovbench.bench.probe.shape._ACTIVE_WEIGHTS", 1e5)
    monkeypatch.setattr("ovbench.bench.probe.shape._MOST_ACTIVE_IN_A_BLOCK", 1e6)
    monkeypatch.setattr("ovbench.bench.probe.probe.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    huge = SEVENTY_B | {"num_hidden_layers": 1000, "torch_dtype": "bfloat16"}
    Path("huge.yaml").write_text(json.dumps({"config": huge}))

    preview = ovbench.recommend("huge.yaml", dry_run=True, recipe="int8", context=32, output="a.html")
    rows = {(row["variant"], row["kernel"]): row for row in preview.rows}
    assert set(rows) == {("bf16", "stock"), ("int8", "stock"), ("int8", "packed")} and preview.best is None
    for (variant, _), row in rows.items():
        megabytes = Sizes.of(huge).weights * (2 if variant == "bf16" else 1) / 1e6
        assert row["estimated_disk_mb"] == pytest.approx(megabytes, rel=0.1)
        assert row["estimated_memory_mb"] > row["estimated_disk_mb"] and "does not fit" in row["reason"]
        assert (
            row["status"] == "planned" and row["tokens_per_s"] is row["ttft_ms"] is row["peak_rss_mb"] is None
        )
        assert min(row[f"estimated_{key}"] for key in ("tokens_per_s", "ttft_ms", "seconds")) > 0
    text = preview.render()
    assert "No candidate fits" in text and text.count("~") >= 15 and "~" in Path("a.html").read_text()
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["a.html", "cache", "huge.yaml"]
    assert ovbench.recommend("huge.yaml", dry_run=True, recipe="int8", context=32).rows == preview.rows
    assert "estimate" in tiny.cli("recommend", "--help", cwd=tmp_path).stdout
