"""LoRA adapters as sources, against peft."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import ovbench
from ovbench.models.architecture import load_pretrained
from ovbench.models.source import resolve_source
from ovbench.models.streamed import StreamedModel
from tests import tiny

QUERIES = {"target_modules": ["q_proj"]}
FORMS = {
    "plain": QUERIES,
    "rslora": {"target_modules": "all-linear", "use_rslora": True},
    "dora": {"target_modules": ["v_proj", "down_proj", "embed_tokens"], "use_dora": True},
    "patterns": QUERIES | {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {r"0\..*q_proj": 3}},
    "saved": QUERIES | {"modules_to_save": ["embed_tokens", "input_layernorm"]},
    "saved and tied": QUERIES | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "head": {"target_modules": ["lm_head"]},
    "tokens": QUERIES | {"trainable_token_indices": [3, 181]},
    "more tokens": QUERIES | {"modules_to_save": ["embed_tokens", "lm_head"]},
    "gpt2": {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "bias": "all", "use_dora": True},
}
TOKENS = np.arange(1, 201, 5).reshape(2, 20)


def fine_tune(root, form):
    """Returns the logits of the adapter beside its base, unmerged."""
    import peft

    base = tiny.make_checkpoint(root / "base", "gpt2" if form == "gpt2" else "llama")
    model = AutoModelForCausalLM.from_pretrained(base)
    if form == "more tokens":
        model.resize_token_embeddings(tiny.VOCABULARY + 8, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **FORMS[form])).eval()
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.05 * torch.randn_like(weight)
        model.save_pretrained(root / "tuned")
        return model(torch.from_numpy(TOKENS)).logits.numpy()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_the_merged_model_has_pefts_logits(tmp_path, form):
    expected, source = fine_tune(tmp_path, form), resolve_source(str(tmp_path / "tuned"))
    assert tiny.relative_error(tiny.torch_logits(tmp_path / "base", TOKENS), expected[..., :384]) > 0.01
    whole = load_pretrained(*source.for_transformers(), source.config, "f32", False)
    with torch.no_grad():
        for model in (whole, StreamedModel(source, False, keeps_blocks=False).module):
            assert tiny.relative_error(model(torch.from_numpy(TOKENS)).logits.numpy(), expected) < 1e-5


def test_an_adapter_is_built_scored_against_itself_and_followed(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = fine_tune(tmp_path, "more tokens")
    (tmp_path / "tuned/chat_template.jinja").write_text("its own")
    (folder,) = ovbench.compress("tuned", "fp32")
    assert (
        tiny.relative_error(tiny.openvino_logits(folder / "openvino_model.xml", TOKENS, 9), expected) < 1e-4
    )
    assert folder.parent.name == "tuned" and (folder / "chat_template.jinja").read_text() == "its own"
    (row,) = ovbench.evaluate(folder, data=built.scoring, window=32, windows=2)
    assert row["kl_divergence"] < 1e-5
    before = resolve_source("tuned").content_hash
    tiny.flip_a_bit("tuned/adapter_model.safetensors")
    assert resolve_source("tuned").content_hash != before


def test_what_cannot_be_merged_is_refused_with_its_cause(tmp_path):
    fine_tune(tmp_path, "plain")
    path = tmp_path / "tuned/adapter_config.json"
    settings = json.loads(path.read_text())
    for change, words in (
        ({"peft_type": "IA3"}, "type IA3.*merge_and_unload"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"base_model_name_or_path": "/no/such/base"}, "adapter for /no/such/base.*base_model_name_or_path"),
    ):
        path.write_text(json.dumps(settings | change))
        with pytest.raises(ovbench.InputError, match=words):
            resolve_source(str(path.parent))
    path.write_text(json.dumps(settings))
    shutil.rmtree(tmp_path / "base")
    tiny.make_checkpoint(tmp_path / "base", "qwen3")
    with pytest.raises(ovbench.InputError, match="does not fit"):
        StreamedModel(resolve_source(str(path.parent)), False, keeps_blocks=True)
