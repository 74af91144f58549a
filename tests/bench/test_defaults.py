"""By default a variant runs as an untouched deployment would."""

import os

import openvino as ov
import pytest

import ovbench
from ovbench.artifacts.executed import read_executed
from ovbench.artifacts.variant import Variant
from ovbench.system import bandwidth
from ovbench.system.machine import this_machine, usable_cpus
from ovbench.system.topology import last_level_cache_bytes, latency_cores, read_cpus
from tests import tiny

QUICK = {"context": 8, "new_tokens": 4, "seconds": 0, "rounds": 1}


def test_precision_and_threads_are_those_that_openvino_picks(toy, monkeypatch):
    monkeypatch.delenv("OVBENCH_AUTO_PRECISION")
    untouched = ov.Core().compile_model(
        "models/toy/fp32/graphs/stateful.xml", "CPU", {"PERFORMANCE_HINT": "LATENCY"}
    )
    step, _, decode = ovbench.run("models/toy/fp32", **QUICK)
    assert decode["inference_precision"] == untouched.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    assert decode["threads"] == min(untouched.get_property("INFERENCE_NUM_THREADS"), usable_cpus())
    assert step["inference_precision"] == "f32"


@pytest.mark.skipif("avx512f" not in this_machine().isa, reason="OpenVINO needs AVX-512 even to emulate bf16")
def test_quality_is_scored_at_each_precision_that_is_timed(copy, monkeypatch):
    monkeypatch.setenv("OVBENCH_AUTO_PRECISION", "bf16")
    scoring = {"eval": True, "data": copy.scoring, "window": 16, "windows": 2, "reference": False}
    step, _, decode = ovbench.run(copy.model / "fp32", results=copy.root / "results", **QUICK, **scoring)
    assert decode["inference_precision"] == "bf16"
    assert (step["inference_precision"], decode["kv_dtype"], decode["int8_share"]) == ("f32", "bf16", 0)
    assert 0 < abs(decode["perplexity"] / step["perplexity"] - 1) < 0.05
    weights, cache = 2 * 96 * (2 * 96 + 2 * 48 + 3 * 136) + 96 * tiny.VOCABULARY, 2 * 2 * 48 * (8 + 2)
    read = decode["bandwidth_share"] * decode["bandwidth_gb_s"] * 1e6 * decode["latency_ms"]
    assert read == pytest.approx(2 * (weights + cache))


def test_half_sparse_variants_get_a_decompression_rate(toy):
    variant = Variant.open(toy / "models/toy/w8a8")
    for sparsity, rate in ((0.01, None), (0.5, 0.4), (0.7, 0.6)):
        variant.audit.sparsity = sparsity
        assert variant.sparse_decompression_rate == rate


def test_the_latency_hint_takes_a_whole_socket_and_only_its_fast_cores(tmp_path):
    root = tmp_path / "system/cpu"
    for number in range(16):  # Two sockets of two nodes, each with two cores of two threads.
        facts = {"topology/physical_package_id": number // 8, "topology/core_id": number // 2 % 4}
        facts[f"node{number // 4}/cpulist"] = ""
        for level, shared, size in ((2, number, "1024K"), (3, number // 8, "4096K")):
            cache = {"level": level, "shared_cpu_list": shared, "size": size}
            facts |= {f"cache/index{level}/{name}": value for name, value in cache.items()}
        for name, value in facts.items():
            (root / f"cpu{number}/{name}").parent.mkdir(parents=True, exist_ok=True)
            (root / f"cpu{number}/{name}").write_text(f"{value}\n")
    assert latency_cores(read_cpus(root, range(16))) == 4
    assert last_level_cache_bytes(root) == 8 << 20
    (tmp_path / "cpu_atom").mkdir()
    (tmp_path / "cpu_atom/cpus").write_text("2-5,6,7\n")
    assert (latency_cores(read_cpus(root, range(8))), latency_cores(read_cpus(root, range(2, 8)))) == (1, 3)


def test_the_bandwidth_probe_is_pinned_as_the_case_is(monkeypatch):
    allowed, seen = os.sched_getaffinity(0), set()
    monkeypatch.setattr(bandwidth, "_BYTES_A_THREAD", 1024)
    monkeypatch.setattr(bandwidth.np, "max", lambda _: seen.update(os.sched_getaffinity(0)))
    bandwidth.measure_bandwidth(1, (max(allowed),))
    assert (seen, os.sched_getaffinity(0)) == ({max(allowed)}, allowed)


@pytest.mark.parametrize(("recipe", "share"), [("fp32", 0), ("w8a8", None)])
def test_fused_float_layers_do_not_make_the_int8_share_unknown(toy, recipe, share):
    port = '<port precision="BF16"><dim>64</dim><dim>64</dim></port>'
    (toy / "executed.xml").write_text(
        '<net><layers><layer id="0" name="fused" type="QKVProjection">'
        f'<data originalLayersNames="fused" primitiveType="ref_any_bf16"/><input>{port * 4}</input>'
        "</layer></layers></net>"
    )
    audit = Variant.open(toy / "models/toy" / recipe).audit
    assert read_executed((toy / "executed.xml").read_text(), audit, 0).int8_share == share
