"""The text model of a checkpoint that also sees images, against transformers' whole model."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from ovbench.models.architecture import load_pretrained
from ovbench.models.source import resolve_source
from ovbench.models.streamed import StreamedModel
from tests import tiny

SEEING = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWENS = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
EVEN = tiny.NEWER["qwen3"] | {"head_dim": 16}
WHOLE = {
    "qwen3_5": (tiny.NEWER["qwen3_5_text"], QWENS),
    "gemma4": (tiny.NEWER["gemma4_text"], SEEING),
    "gemma3": (tiny.NEWER["gemma3_text"], SEEING),
    "mistral3": (tiny.NEWER["ministral3"] | {"model_type": "ministral3"}, SEEING),
    "mistral3-small": (EVEN | {"model_type": "mistral"}, SEEING),
    "idefics3": (EVEN | {"model_type": "llama", "pad_token_id": 0}, SEEING),
    "qwen2_5_vl": (EVEN | THREE_AXES, QWENS),
    "qwen3_vl": (EVEN | THREE_AXES, QWENS | {"deepstack_visual_indexes": [0]}),
}


@pytest.mark.parametrize("name", WHOLE)
@torch.no_grad()
def test_it_has_the_logits_of_the_whole_model(tmp_path, name):
    text, vision = json.loads(json.dumps(WHOLE[name]))
    parts = {"text_config": text | {"vocab_size": tiny.VOCABULARY}, "vision_config": vision}
    ties = {"tie_word_embeddings": False} if "-" in name else {}
    whole = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name.split("-")[0], **parts, **ties))
    for weight in whole.parameters():
        weight += 0.05 * torch.randn_like(weight)
    whole.eval().save_pretrained(tmp_path)
    source, tokens = resolve_source(str(tmp_path)), torch.from_numpy(tiny.some_tokens()).clamp(min=11)
    expected, alone = whole(tokens).logits, load_pretrained(tmp_path, None, source.config, "f32", False)
    for model in (alone, StreamedModel(source, False, keeps_blocks=False).module):
        assert tiny.relative_error(model(tokens).logits.numpy(), expected.numpy()) < 1e-5
