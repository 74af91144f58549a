"""The source's tokenizer in GGUF's form, so that llama.cpp's own programs can use the file.

llama.cpp knows ways to split a text by their names only. So each is tried, and one counts only if it
gives the source's tokens.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf

from ovbench.artifacts.llama.tokenizer import GgufTokenizer
from ovbench.system.scratch import scratch_folder
from ovbench.text.tokenizer import PROBE, adds_bos

_SPLITTERS = ("gpt-2", "smollm", "qwen2", "llama-bpe", "tekken", "qwen35", "gpt-4o", "refact")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    size: int  # The model's, which may be padded.
    kind: str
    splitter: str
    adds_space: bool

    def add_to(self, writer: Any) -> None:
        tokenizer = self.tokenizer
        by_id = {index: token for token, index in tokenizer.get_vocab().items()}
        tokens = [by_id.get(index, f"[PAD{index}]") for index in range(self.size)]
        merges = _merges(tokenizer)
        writer.add_tokenizer_model(self.kind)
        writer.add_tokenizer_pre(self.splitter)
        writer.add_token_list(tokens)
        writer.add_token_types(list(self._types(by_id)))
        if self.kind == "gpt2":
            writer.add_token_merges([" ".join(pair) for pair in merges])
        else:  # The pair with the highest score is merged first.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(self.adds_space)
        for role in ("bos", "eos", "unk", "pad"):
            if (index := getattr(tokenizer, f"{role}_token_id")) is not None:
                getattr(writer, f"add_{role}_token_id")(index)
        writer.add_add_bos_token(adds_bos(tokenizer))
        if isinstance(tokenizer.chat_template, str):
            writer.add_chat_template(tokenizer.chat_template)

    def _types(self, by_id: dict[int, str]) -> Iterator[int]:
        added, types = self.tokenizer.added_tokens_decoder, gguf.TokenType
        for index in range(self.size):
            if index not in by_id:
                yield types.UNUSED
            elif self.kind == "llama" and _BYTE.fullmatch(by_id[index]):
                yield types.BYTE
            elif index in added:
                yield types.CONTROL if added[index].special else types.USER_DEFINED
            else:
                yield types.NORMAL


def find_vocabulary(tokenizer: Any, size: int, architecture: str) -> Vocabulary | None:
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) > size or not _merges(tokenizer):
        return None
    if tokenizer.backend_tokenizer.model.byte_fallback:
        has_bytes = sum(bool(_BYTE.fullmatch(token)) for token in tokenizer.get_vocab()) == 256
        ways = [("llama", "default", adds_space) for adds_space in (True, False) if has_bytes]
    else:
        ways = [("gpt2", splitter, False) for splitter in _SPLITTERS]
    forms = (Vocabulary(tokenizer, size, *way) for way in ways)
    with scratch_folder() as scratch:
        return next((form for form in forms if _agrees(form, architecture, scratch / "probe.gguf")), None)


def _agrees(vocabulary: Vocabulary, architecture: str, path: Path) -> bool:
    writer = gguf.GGUFWriter(path, architecture)
    vocabulary.add_to(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return GgufTokenizer(path).encode(PROBE) == vocabulary.tokenizer(PROBE, verbose=False).input_ids


def _merges(tokenizer: Any) -> list[list[str]]:
    return json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges", [])
