"""A model's tokenizer, which gives the ids of its tokenizer.json."""

import functools
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from ovbench.system.errors import InputError, summarize
from ovbench.system.files import read_json_object, write_atomically
from ovbench.system.model_files import has_tokenizer

# Text on which ways to split it differ.
PROBE = (
    "It's 1234567 o'clock, I'M told: 3.14159 and 2024!\n\n\tdef parseHTMLPage(x):\n        return x[0]\n"
    " naïve café, 東京 and привет 🙂 (yes)... /usr/bin/env \n  DON'T  stop 42x 100 + 2000;\r\n#include <a.h>"
    " x  = 12\n   34 ½ end"
)
_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")


def without_torch(
    tokenizing: Callable[_Arguments, _Returned], trust_remote_code: bool
) -> Callable[_Arguments, _Returned]:
    """For a child process. transformers imports PyTorch if it can, which makes its start six times as long.

    A checkpoint's own code may need PyTorch, so then it stays.
    """
    return tokenizing if trust_remote_code else functools.partial(_call_without_torch, tokenizing)


def _call_without_torch(function: Callable[..., _Returned], *args: object, **kwargs: object) -> _Returned:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    return function(*args, **kwargs)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    # transformers would make an empty tokenizer from the config alone.
    if not has_tokenizer(folder):
        raise InputError(
            f"{folder} has no tokenizer, so it cannot read text. Copy the model's tokenizer files there."
        )
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        named = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        is_own_code = not type(named).__module__.startswith("transformers.")
        if is_own_code or type(named) is PreTrainedTokenizerFast or not (folder / "tokenizer.json").exists():
            return named
        # A named class, such as Llama's, puts its own way to split text in place of the file's.
        # It is still the one that knows the special tokens where the files leave them out.
        known = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
        special = {role: token for role, token in named.special_tokens_map.items() if token in known}
        return PreTrainedTokenizerFast.from_pretrained(folder, **special)
    except Exception as error:
        raise InputError(
            f"The tokenizer in {folder} does not load ({summarize(error)[:200]}). "
            "Restore its files, or pass --trust-remote-code if it brings its own code."
        ) from None


def name_true_class(folder: Path, trust_remote_code: bool) -> None:
    """In a folder of ovbench's. Afterwards AutoTokenizer gives the ids of its tokenizer.json too."""
    from transformers import AutoTokenizer

    true = load_tokenizer(folder, trust_remote_code)
    named = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if named(PROBE).input_ids != true(PROBE).input_ids:
        path = folder / "tokenizer_config.json"
        settings = true.special_tokens_map | (read_json_object(path) if path.exists() else {})
        write_atomically(
            path, json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}, indent=2)
        )


def text_of(tokens: Iterable[int], tokenizer: Any) -> str:
    return tokenizer.decode(
        list(map(int, tokens)), skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


def adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id])
