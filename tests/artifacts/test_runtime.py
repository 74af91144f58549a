import shutil

import pytest

from ovbench.artifacts.executed import explain_sparse_decompression
from ovbench.artifacts.variant import Variant
from ovbench.results.schema import Executed
from tests import tiny
from tests.results.factory import MACHINE


def test_a_variant_holds_its_weights_once(built):
    files = [path for path in (built.model / "w8a8").rglob("*.bin") if not path.is_symlink()]
    assert [path.name for path in files] == ["openvino_model.bin"]


def test_graphs_are_derived_again_when_their_links_were_lost(copy):
    shutil.rmtree(copy.model / "w8a8/graphs")
    variant, tokens = Variant.open(copy.model / "w8a8"), tiny.some_tokens()
    stateful = variant.graph("stateful", "convolution", copy.root / "cache")
    assert stateful.bin.resolve() == variant.ir.bin
    stored = tiny.openvino_logits(variant.ir.xml, tokens, prompt=10)
    assert tiny.relative_error(tiny.openvino_logits(stateful.xml, tokens, prompt=10), stored) < 0.02


def test_variant_and_export_generate_pytorchs_tokens_in_optimum(copy):
    import torch
    from optimum.intel import OVModelForCausalLM
    from transformers import AutoModelForCausalLM

    tiny.cli("export", "models/tiny/fp32", "--out", "deployed", "--last-logits", cwd=copy.root)
    assert (
        "exists already"
        in tiny.cli("export", "models/tiny/fp32", "--out", "Tiny", "--force", cwd=copy.root, expect=2).stderr
    )
    prompt = torch.from_numpy(tiny.some_tokens(1, 9))
    settings = {
        "max_new_tokens": 6,
        "min_new_tokens": 6,
        "do_sample": False,
        "attention_mask": torch.ones_like(prompt),
    }
    expected = AutoModelForCausalLM.from_pretrained(copy.checkpoint).generate(prompt, **settings)
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    for folder, stateful in ((copy.model / "fp32", False), (copy.root / "deployed", True)):
        model = OVModelForCausalLM.from_pretrained(folder, ov_config=exact)
        assert model.stateful == stateful
        assert torch.equal(model.generate(prompt, **settings), expected)
    assert (copy.root / "deployed/openvino_tokenizer.xml").exists()


def test_an_export_in_convolution_form_audits_like_its_variant(copy):
    tiny.cli("export", "models/tiny/w8a8-sparse70", "--int8-form", "convolution", cwd=copy.root)
    exported = Variant.open(copy.root / "exports/tiny-w8a8-sparse70").audit
    original = Variant.open(copy.model / "w8a8-sparse70").audit
    assert sorted(exported.layers, key=lambda layer: layer.name) == sorted(
        original.layers, key=lambda layer: layer.name
    )


@pytest.mark.parametrize(
    ("isa", "kernel", "rate", "message"),
    [
        ("avx2", "jit_gemm_I8", 0.6, "needs AMX"),
        ("amx_int8", "brgemm_avx512_amx_sparse_I8", 0.6, "ran on 100%"),
        ("amx_int8", "brgemm_avx512_amx_I8", 1.0, "no decompression rate"),
        ("amx_int8", "brgemm_avx512_amx_I8", 0.9, "no layer has the 90% zeros"),
        ("amx_int8", "brgemm_avx512_amx_I8", 0.6, "multiples of 64"),
    ],
)
def test_sparse_decompression_is_explained(built, isa, kernel, rate, message):
    audit = Variant.open(built.model / "w8a8-sparse70").audit
    machine = MACHINE.model_copy(update={"isa": [isa]})
    assert message in explain_sparse_decompression(
        Executed(linear_kernels={kernel: 1.0}), audit, rate, machine
    )
