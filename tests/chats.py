"""Chats, and a model that reads them with one token for each byte."""

import json
from pathlib import Path

from tests import tiny

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TIMING = {"context": 16, "new_tokens": 4, "rounds": 1, "seconds": 0}
SCORING = {"window": 64, "windows": 4}


def flags(*keywords):
    return [f"--{key.replace('_', '-')}={value}" for group in keywords for key, value in group.items()]


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def some_chats(count, planted=""):
    return [chat(planted + tiny.prose(seed, 2), planted + tiny.prose(500 + seed, 3)) for seed in range(count)]


def save(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(path)


def make_chat_model(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    tiny.make_checkpoint(folder, "llama", config=sizes | {"max_position_embeddings": 2048})
    pieces = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
