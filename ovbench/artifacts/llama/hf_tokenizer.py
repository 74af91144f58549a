"""The tokenizer inside a GGUF file, in the form of transformers. llama.cpp still does the work."""

from pathlib import Path

from transformers import PreTrainedTokenizer

from ovbench.artifacts.llama.tokenizer import GgufTokenizer


class LlamaCppTokenizer(PreTrainedTokenizer):
    """A token's name is its number in brackets."""

    def __init__(self, path: Path) -> None:
        self._inner = inner = GgufTokenizer(path)
        ends = {"bos_token": inner.bos, "eos_token": inner.eos}
        super().__init__(
            **{role: self._convert_id_to_token(token) for role, token in ends.items() if token >= 0},
            special_tokens_pattern="bos" if inner.adds_bos else "none",
            split_special_tokens=True,
        )

    @property
    def vocab_size(self) -> int:
        return self._inner.size

    def get_vocab(self) -> dict[str, int]:
        return {self._convert_id_to_token(token): token for token in range(self.vocab_size)}

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **_: object) -> str:
        tokens = [token_ids] if isinstance(token_ids, int) else token_ids
        return self._inner.decode(tokens, with_special=not skip_special_tokens)

    def _tokenize(self, text: str, **_: object) -> list[str]:
        return list(map(self._convert_id_to_token, self._inner.encode(text, with_bos=False)))

    def _convert_token_to_id(self, token: str) -> int:
        return int(token[1:-1])

    def _convert_id_to_token(self, index: int) -> str:
        return f"<{index}>"
