"""A checkpoint is built as all of its tensors and settings say, or not at all."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import ovbench
from tests import tiny


def with_tensor(folder, architecture, name, tensor):
    tiny.make_checkpoint(folder, architecture)
    save_file(load_file(folder / "model.safetensors") | {name: tensor}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("transformer.wpe.weight", (tiny.LIMIT, 64)),
        ("transformer.blocks.0.attn.q_ln.weight", (64,)),
        ("transformer.blocks.1.ffn.up_proj.bias", (256,)),
        ("transformer.norm_f.bias", (64,)),
        ("transformer.blocks.2.norm_1.weight", (64,)),
    ],
)
def test_a_tensor_without_a_place_is_an_error(tmp_path, name, shape):
    folder, named = with_tensor(tmp_path / "m", "mpt", name, torch.ones(shape)), name.rpartition(".")[0]
    with pytest.raises(ovbench.InputError, match=named):
        ovbench.compress(folder, "fp32", out=tmp_path / "models")
    assert "cannot be built" in tiny.cli("inspect", folder, cwd=tmp_path, expect=2).stdout
    (text := tmp_path / "text.txt").write_text(tiny.prose(1, 99))
    (row,) = ovbench.evaluate(
        folder, engine="torch", data=text, window=8, windows=1, reference=False, results=tmp_path
    )
    assert row["status"] == "failed" and named in row["reason"]


def test_a_buffer_that_is_made_afresh_is_harmless(tmp_path):
    folder = with_tensor(
        tmp_path / "m", "llama", "model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(8)
    )
    assert "It can be read" in tiny.cli("inspect", folder, cwd=tmp_path).stdout


def test_a_setting_that_transformers_would_not_heed_is_an_error(tmp_path):
    tiny.make_checkpoint(tmp_path / "m", "mpt", config={"attn_config": {"alibi_bias_max": 16}})
    assert "alibi_bias_max 16" in tiny.cli("inspect", "m", cwd=tmp_path, expect=2).stderr
