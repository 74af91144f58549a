import json
from pathlib import Path

import gguf
import pytest

import ovbench
from ovbench.artifacts.llama.tokenizer import GgufTokenizer
from ovbench.artifacts.locks import held_file
from ovbench.compression.to_gguf.vocabulary import find_vocabulary
from ovbench.system.errors import InputError, OvbenchError
from ovbench.text.tokenizer import load_tokenizer
from tests import tiny
from tests.llama.parts import QUICK, logits, stored

pytestmark = pytest.mark.llama

_SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def _sharpen(model):
    """With attention as flat as a fresh model's, a wrong rotation would hardly show."""
    for name, weight in model.named_parameters():
        weight *= 3 if "q_proj" in name or "k_proj" in name else 1


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3}),
        (
            "mistral",
            {"head_dim": 32, "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
        ),
        ("qwen2", {"rope_parameters": _SCALED | {"rope_type": "yarn"}}),
        ("qwen3", {"head_dim": 32}),
        ("gpt2", {}),
        ("phi", {"hidden_act": "gelu_new", "num_key_value_heads": 6}),
        ("gpt_oss", {"rope_parameters": _SCALED | {"rope_type": "yarn"}}),
        *(
            (name, {})
            for name in tiny.NEWER
            if not name.startswith(("falcon", "opt", "gemma2", "gpt_oss")) and name != "qwen3"
        ),
        ("mpt", {"d_model": 96, "n_heads": 6, "attn_config": {"clip_qkv": 1.0}}),
    ],
)
def test_an_f32_file_gives_transformers_logits(tmp_path, family, config):
    checkpoint = tiny.make_checkpoint(tmp_path / "m", family, _sharpen, config)
    (file,) = ovbench.compress(checkpoint, gguf="f32", out=tmp_path)
    tokens = tiny.some_tokens(1, 48)
    assert tiny.relative_error(logits(file, tokens[0]), tiny.torch_logits(checkpoint, tokens)[0]) < 0.01
    notes = json.loads(file.with_name("gguf.json").read_text())["notes"]
    assert any("sees the last 64" in note for note in notes) == (family == "mistral")


def test_each_type_holds_the_sources_weights(both):
    made = ovbench.compress("Wide", gguf="f16,BF16,Q4_K,q4_k_m,Q8_0")
    assert made == [stored(name) for name in ("F16", "BF16", "Q4_K_M", "Q8_0")]

    def matrix(path):
        (tensor,) = (
            tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "blk.0.ffn_down.weight"
        )
        return tensor.tensor_type.name, gguf.dequantize(tensor.data, tensor.tensor_type)

    for path, name, most in zip(
        made, ("F16", "BF16", "Q4_K", "Q8_0"), (0.0003, 0.003, 0.1, 0.01), strict=True
    ):
        found, values = matrix(path)
        assert found == name
        assert 0 < tiny.relative_error(values, matrix(stored("F32"))[1]) < most
    assert sorted(path.name for path in Path("models/wide/gguf").glob("*/")) == [
        "BF16", "F16", "F32", "Q4_0", "Q4_K_M", "Q8_0",
    ]  # fmt: skip
    assert "GGUF from" in tiny.cli("list", cwd=both).stdout


def test_the_file_has_the_sources_tokenizer(both):
    text, inner = tiny.prose(5, 200) + "It's 2024, é 東", GgufTokenizer(stored("Q8_0"))
    assert inner.encode(text) == load_tokenizer(Path("Wide"), False)(text).input_ids
    assert inner.decode(inner.encode(text)) == text


def test_a_tokenizer_is_written_only_where_llama_cpp_gives_its_tokens():
    from tokenizers import Tokenizer, models, normalizers
    from transformers import PreTrainedTokenizerFast

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ton", "to", "▁to", "on"]
    merges = [("t", "o"), ("▁", "to"), ("o", "n")]
    inner = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, byte_fallback=True))

    def find(*steps):
        inner.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
        return find_vocabulary(tokenizer, 300, "llama")

    assert [(found.kind, found.adds_space) for found in (find(normalizers.Prepend("▁")), find())] == [
        ("llama", True), ("llama", False),
    ]  # fmt: skip
    assert find(normalizers.Lowercase()) is None


def test_a_card_gets_synthetic_weights_and_a_copy_still_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file,) = ovbench.compress("tiny-llama", gguf="Q4_0")
    Path("copy.gguf").write_bytes(file.read_bytes())
    row = ovbench.run("copy.gguf", flash_attention="on", **QUICK)[-1]
    assert (row["status"], row["model"], row["synthetic"]) == ("ok", "tiny-llama", True)
    for target, more in (("copy.gguf", {}), ("tiny-llama", {"engine": "llama.cpp"})):
        with pytest.raises(InputError, match="synthetic weights"):
            ovbench.evaluate(target, **more)


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [("gpt_neox", {}, "this model is gpt_neox"), ("llama", {"hidden_act": "relu"}, "the activation relu")],
)
def test_what_cannot_be_converted_names_the_converter(tmp_path, family, config, cause):
    tiny.make_checkpoint(tmp_path / "m", family, config=config)
    error = tiny.cli("run", "m", "--engine", "llama.cpp", "--context", 8, cwd=tmp_path, expect=2).stderr
    assert cause in error and "convert_hf_to_gguf.py" in error
    assert not list(tmp_path.glob("models/m/gguf/*/"))


def test_weights_past_f16_are_refused(tmp_path):
    tiny.make_checkpoint(tmp_path / "m", "gpt2", lambda model: model.transformer.wte.weight[0].fill_(1e5))
    with pytest.raises(OvbenchError, match=r"wte\.weight has values that F16 cannot hold"):
        ovbench.compress(tmp_path / "m", gguf="Q8_0", out=tmp_path / "models")


def test_a_file_is_reused_until_its_source_changes(both):
    before = stored("Q8_0").stat().st_ino
    assert ovbench.compress("Wide", gguf="Q8_0")[0].stat().st_ino == before
    tiny.flip_a_bit("Wide/model.safetensors")
    with pytest.raises(InputError, match=r"other weights.*--force"):
        ovbench.run("Wide", engine="llama.cpp", **QUICK)
    (notes := stored("Q8_0").with_name("notes.txt")).write_text("Mine.")
    with held_file(stored("Q8_0")), pytest.raises(InputError, match="in use"):
        ovbench.compress("Wide", gguf="Q8_0", force=True)
    assert ovbench.compress("Wide", gguf="Q8_0", force=True)[0].stat().st_ino != before
    assert notes.read_text() == "Mine."
    with pytest.raises(InputError, match=r"other weights than .*fp32"):
        ovbench.run("models/wide", gguf="Q8_0", **QUICK)


def test_an_unknown_type_lists_the_known_ones():
    with pytest.raises(InputError, match=r"--gguf IQ1_S: ovbench makes F32, .*as a TARGET"):
        ovbench.compress("tiny-llama", gguf="Q4_0,IQ1_S")
