"""The tokenizer inside a GGUF file."""

import ctypes
from pathlib import Path

from ovbench.artifacts.llama.library import llama, load_model
from ovbench.system.errors import OvbenchError

_MOST_BYTES_A_TOKEN = 256


class GgufTokenizer:
    def __init__(self, path: Path) -> None:
        self._vocabulary = llama().llama_model_get_vocab(load_model(path, vocabulary_only=True))
        if llama().llama_vocab_type(self._vocabulary) == llama().LLAMA_VOCAB_TYPE_NONE:
            raise OvbenchError(f"{path.name} has no tokenizer. Score a file from llama.cpp's converter.")
        self.adds_bos = bool(llama().llama_vocab_get_add_bos(self._vocabulary))
        self.bos, self.eos = (
            llama().llama_vocab_bos(self._vocabulary),
            llama().llama_vocab_eos(self._vocabulary),
        )
        self.size = llama().llama_vocab_n_tokens(self._vocabulary)

    def encode(self, text: str, *, with_bos: bool = True) -> list[int]:
        raw = text.encode()
        tokens = (ctypes.c_int32 * (3 * len(raw) + 8))()  # A space can become three tokens of one byte.
        count = llama().llama_tokenize(self._vocabulary, raw, len(raw), tokens, len(tokens), with_bos, True)
        return tokens[:count]

    def decode(self, tokens: list[int], *, with_special: bool = False) -> str:
        text = ctypes.create_string_buffer(_MOST_BYTES_A_TOKEN * len(tokens))
        given = (ctypes.c_int32 * len(tokens))(*tokens)
        length = llama().llama_detokenize(
            self._vocabulary, given, len(given), text, len(text), False, with_special
        )
        return text.raw[:length].decode(errors="replace")
