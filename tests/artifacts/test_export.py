"""An export is the model that was scored."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import ovbench
import ovbench.artifacts.export
from ovbench.artifacts.export_check import pipeline_of
from ovbench.system.child import call_in_child
from tests import tiny

TEXT = "x  = 12\n   34 ½ and so on"


def sharpen(model):
    """With attention as flat as a fresh model's, a wrong one would hardly show."""
    for name, weight in model.named_parameters():
        weight *= 3 if weight.ndim == 2 and not any(part in name for part in ("embed", "wte")) else 1


def generated(program, prompts, count):
    """By the program's own pipeline, or for a folder, by GenAI's defaults."""
    import openvino as ov
    import openvino_genai as genai

    pipeline = (
        genai.LLMPipeline(program, "CPU", KV_CACHE_PRECISION="f16")
        if program.is_dir()
        else pipeline_of(program)
    )
    greedy, tensors = (
        genai.GenerationConfig(max_new_tokens=count, ignore_eos=True),
        [ov.Tensor(row[None]) for row in prompts],
    )
    if isinstance(pipeline, genai.LLMPipeline):
        return [pipeline.generate(tensor, greedy).tokens[0] for tensor in tensors]
    return [result.m_generation_ids[0] for result in pipeline.generate(tensors, [greedy] * len(tensors))]


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("mpt", {"d_model": 96, "n_heads": 6}),
        ("falcon-rw", {}),
        ("phi3", {}),
        ("gemma2", {"attn_logit_softcapping": 1.0}),
    ],
)
@pytest.mark.slow
def test_its_programs_give_transformers_tokens(tmp_path, monkeypatch, architecture, config):
    monkeypatch.chdir(tmp_path)
    checkpoint = tiny.make_checkpoint(Path("m"), architecture, sharpen, config)
    folder = ovbench.export(ovbench.compress("m", "fp32")[0]).absolute()
    prompts = [*tiny.some_tokens(3, 60)[:1], *tiny.some_tokens(6, 8)]  # Long rope switches at 16.
    expected = [tiny.greedy_tokens(checkpoint, prompt[None], 6)[0] for prompt in prompts]
    for program in (folder / "generate.py", folder / "serve.py", *[folder] * (architecture == "mpt")):
        assert call_in_child(generated, program, prompts, 6) == expected
    given = {"workload": "serve", "users": 2, "requests": 2, "context": 20, "new_tokens": 2, "seconds": 0}
    (row,) = ovbench.run("models/m/fp32", **given)
    assert row["status"] == ("skipped" if architecture == "gemma2" else "ok")
    if architecture == "phi3":  # This answer passes the switch.
        tokenizer = tiny.tokenizer_of(checkpoint)
        (tokens,) = tiny.greedy_tokens(checkpoint, np.array([tokenizer("kato mi").input_ids]), 32)
        said = subprocess.run(
            [sys.executable, folder / "generate.py", "kato mi"], capture_output=True, text=True
        )
        assert 0 not in tokens and said.stdout.split() == tokenizer.decode(tokens).split()


def test_an_export_that_disagrees_is_not_kept(chat_model, monkeypatch):
    write = ovbench.artifacts.export.write_programs

    def write_for_another_model(folder, loading):
        write(folder, loading)
        tiny.edit(folder / "serving.json", '"graph_folder": null', f'"graph_folder": "{other}"')

    other = str(
        ovbench.export(ovbench.compress(tiny.make_checkpoint(Path("o"), "llama"), "fp32")[0]).absolute()
    )
    monkeypatch.setattr("ovbench.artifacts.export.write_programs", write_for_another_model)
    with pytest.raises(
        ovbench.OvbenchError, match=r"not kept\. serve\.py answers a prompt of 6 tokens otherwise"
    ):
        ovbench.export("models/m/fp32")
    assert not Path("exports/m-fp32").exists()


def head_rows(folder):
    """The tokens that the head is given for a prompt of 40, in the graph that generate.py loads."""
    import openvino as ov

    (inner,) = [
        name for name in ("batching",) if f'folder / "{name}"' in (folder / "generate.py").read_text()
    ]
    core = ov.Core()
    for library in folder.glob("*.so"):
        core.add_extension(str(library))
    model = core.read_model(folder / inner / "openvino_model.xml")
    feed = {
        "input_ids": np.ones((40, 1), np.int64), "attention_mask": np.ones((40, 1), np.int64),
        "position_ids": np.zeros((40, 1), np.int64), "beam_idx": np.arange(40, dtype=np.int32),
        "sampled_tokens_indices": np.array([39]),
    }  # fmt: skip
    return len(core.compile_model(model, "CPU")(feed)["logits"])


@pytest.mark.parametrize(
    ("architecture", "options"), [("llama", {"kernel": "packed", "last_logits": True}), ("granite", {})]
)
@pytest.mark.slow
def test_the_head_runs_only_on_the_sampled_token_and_the_versions_are_pinned(
    tmp_path, monkeypatch, architecture, options
):
    monkeypatch.chdir(tmp_path)
    tiny.make_checkpoint(Path("m"), architecture)
    folder = ovbench.export(ovbench.compress("m", "int8")[0], **options)
    assert folder == Path("exports", "m-int8-packed" if options else "m-int8")
    assert call_in_child(head_rows, folder.absolute()) == 1
    pin = f"openvino=={metadata.version('openvino')}"
    assert (
        pin in (folder / "requirements.txt").read_text().split() and pin in (folder / "README.md").read_text()
    )


def genai_tokens(folder):
    import openvino_genai as genai

    tokenizer = genai.Tokenizer(folder)
    tokens = tokenizer.encode(TEXT).input_ids.data[0].tolist()
    return tokens, tokenizer.decode(tokens)


@pytest.mark.llama
@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "GPT2Tokenizer"])
def test_the_ids_are_those_of_tokenizer_json_whatever_class_is_named(tmp_path, monkeypatch, named):
    import gguf
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import AutoTokenizer

    monkeypatch.chdir(tmp_path)
    tiny.make_checkpoint(Path("m"), "llama")
    inner, byte_level = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    inner.decoder, text = decoders.ByteLevel(), f"{TEXT} {tiny.prose(1, 4)}" * 20
    special = ["<s>", "</s>", "<unk>"]
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    inner.train_from_iterator([text], trainer)
    inner.save("m/tokenizer.json")
    roles = dict(zip(("bos_token", "eos_token", "unk_token"), special, strict=True))
    Path("m/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named, **roles}))
    Path("text.txt").write_text(text)
    variant, file = ovbench.compress("m", "fp32", gguf="F16")
    (row,) = ovbench.evaluate(variant, data="text.txt", window=64, windows=1, reference=False)
    tokens = np.array([inner.encode(text).ids[:64]])
    assert row["perplexity"] == pytest.approx(tiny.perplexity("m", tokens), rel=1e-4)
    assert gguf.GGUFReader(file).get_field("tokenizer.ggml.pre").contents() == "smollm"
    folder = ovbench.export(variant).absolute()
    assert call_in_child(genai_tokens, folder) == (inner.encode(TEXT).ids, TEXT)
    assert AutoTokenizer.from_pretrained(folder)(TEXT).input_ids == inner.encode(TEXT).ids
