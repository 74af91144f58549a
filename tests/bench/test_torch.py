"""The PyTorch engine. This file also runs in the install without OpenVINO, so it builds no variant."""

import json
import subprocess

import numpy as np
import pytest
import torch

import ovbench
from ovbench.engines.looping import random_prompt
from tests import tiny
from tests.bench.test_run import QUICK, QUICK_FLAGS, TOOLS, result_of, run_script

pytestmark = pytest.mark.slow

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
PLAIN = {"engine": "torch", "attention": "eager", "torch_mode": "dynamic"} | QUICK


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.make_checkpoint(tmp_path_factory.mktemp("torch") / "tiny", "llama")


@pytest.mark.parametrize("device", DEVICES)
def test_every_method_is_tried_and_the_fastest_generates_transformers_tokens(checkpoint, tmp_path, device):
    settings = {"engine": "torch", "device": device, "dtype": "fp32", "workload": "generate", "batch": 2}
    settings |= {"attention": "sdpa"} if device == "cpu" else {}  # Each kind takes a minute to compile there.
    prefill, decode = ovbench.run(checkpoint, out=tmp_path / "none", results=tmp_path, **settings, **QUICK)
    result = result_of(decode)
    trials = result["executed"]["properties"]["trials"]
    working = {method: ms for method, ms in trials.items() if isinstance(ms, float)}
    assert {method.split("/")[1] for method in working} == {"dynamic", "static", "compiled"}, trials
    assert "{attention}/{torch_mode}".format(**decode) == min(working, key=working.get)
    assert result["rounds"][0]["tokens"] == tiny.greedy_tokens(
        checkpoint, random_prompt(tiny.VOCABULARY, 2, 24), 4
    )
    steps = result["rounds"][0]["phases"]["decode"]["latencies_ms"]
    assert decode["mean_tokens_per_s"] == pytest.approx(2 * len(steps) * 1000 / sum(steps))
    assert prefill["tokens_per_s"] == pytest.approx(2 * 24 * 1000 / decode["ttft_ms"])
    assert bool(decode["gpu"]) == bool(decode["peak_gpu_reserved_mb"]) == (device == "cuda")
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("device", DEVICES)
def test_a_card_runs_without_download_or_ir_and_its_script_repeats_it(tmp_path, device):
    (tmp_path / "mine.yaml").write_text("config: {model_type: mpt, d_model: 64, n_layers: 3, n_heads: 4}")
    flags = (
        "--engine",
        "torch",
        "--device",
        device,
        "--workload",
        "step",
        "--torch-mode",
        "static",
        "--rounds",
        1,
    )
    flags += ("--recipe", "bf16,w8a8", "--set", "model.layers=2", *QUICK_FLAGS)
    done = tiny.cli("run", "mine.yaml", *flags, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    timed, simulated = json.loads(done.stdout)
    assert [timed[key] for key in ("model", "variant", "status", "synthetic")] == [
        "mine-2layers",
        "bf16",
        "ok",
        True,
    ]
    assert (simulated["variant"], simulated["status"], simulated["latency_ms"]) == ("w8a8", "skipped", None)
    assert not (tmp_path / "models").exists()
    subprocess.run([TOOLS / "shellcheck", tmp_path / timed["script"]], check=True)
    assert json.loads(run_script(tmp_path / timed["script"]).stdout)["phases"]["step"]["passes"] == 5


def test_what_cannot_run_is_skipped_and_never_replaced(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    settings = PLAIN | {"device": "cpu,cuda", "attention": "flash_attention_2", "workload": "step"}
    on_cpu, on_cuda = ovbench.run(checkpoint, results=tmp_path, **settings)
    assert (on_cpu["status"], on_cuda["status"]) == ("skipped", "skipped")
    assert "flash_attention_2" in on_cpu["reason"]
    assert "no CUDA device" in on_cuda["reason"]


@pytest.mark.parametrize("device", DEVICES)
def test_out_of_memory_is_a_failed_row(tmp_path, device):
    (tmp_path / "huge.yaml").write_text("config: {model_type: mpt, d_model: 131072, n_layers: 8, n_heads: 4}")
    (row,) = ovbench.run(tmp_path / "huge.yaml", results=tmp_path, workload="step", device=device, **PLAIN)
    assert row["status"] == "failed"
    assert "Out of memory" in row["reason"]


def test_a_sliding_window_compiles_once_and_flash_attention_fetches_nothing(tmp_path, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM

    from ovbench.engines.torch.generator import TorchGenerator

    checkpoint, graphs = tiny.make_checkpoint(tmp_path, "mistral", config={"sliding_window": 8}), []
    model, prompt, compile_with = (
        AutoModelForCausalLM.from_pretrained(checkpoint),
        tiny.some_tokens(1, 5),
        torch.compile,
    )

    def count(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda work, **_: compile_with(work, backend=count))
    with torch.no_grad():
        generator = TorchGenerator(model, "sdpa", "compiled", 16)
        generator.reset()
        generator.prefill(prompt)
        for _ in range(7):
            generator.decode()
    assert (
        torch.cat(generator.tokens, 1).tolist() == tiny.greedy_tokens(checkpoint, prompt, 8)
        and len(graphs) == 1
    )
    monkeypatch.setattr("ovbench.engines.torch.generator.find_spec", lambda _: None)
    with pytest.raises(ovbench.OvbenchError, match="not installed"):
        TorchGenerator(model, "flash_attention_2", "dynamic", 16)


@pytest.mark.parametrize("family", [*tiny.TORCH_ONLY, "qwen3_5_text", "granitemoehybrid", "gemma4_text"])
def test_any_kind_of_state_goes_on_and_comes_back(tmp_path, family):
    import torch

    from ovbench.engines.torch.generator import TorchGenerator
    from ovbench.models.architecture import load_pretrained
    from ovbench.models.source import resolve_source

    checkpoint = tiny.make_checkpoint(tmp_path, family, config=tiny.TORCH_ONLY.get(family))
    model = load_pretrained(checkpoint, None, resolve_source(str(checkpoint)).config, "f32", False)
    generator, prompt = (
        TorchGenerator(model, model.config._attn_implementation, "dynamic", 20),
        tiny.some_tokens(1, 9),
    )
    with torch.no_grad():
        generator.reset()
        generator.prefill(prompt)
        rewind = generator.rewinder()
        for _ in range(1 if family == "recurrent_gemma" else 2):  # Its state is not in its cache.
            for _ in range(3):
                generator.decode()
            tokens = np.hstack([prompt, generator.generated()])[:, :-1]
            assert (
                tiny.relative_error(generator.logits.numpy(), tiny.torch_logits(checkpoint, tokens)[:, -1])
                < 1e-4
            )
            rewind()
