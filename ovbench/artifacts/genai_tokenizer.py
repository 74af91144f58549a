"""Converts a model's tokenizer for OpenVINO GenAI, which also has a template engine of its own."""

from pathlib import Path
from typing import Any
from unittest import mock

from ovbench.system.errors import OvbenchError
from ovbench.text.tokenizer import PROBE, load_tokenizer, name_true_class

TOKENIZER_XMLS = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")
_PUNCTUATION = r"[\p{P}$+<=>^`|~]"  # The converter leaves out these signs, at which Falcon splits too.
_QUESTION = [{"role": "user", "content": "What is 12 + 30?"}]


def convert_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """In a child process. Returns transformers' tokenizer, and fails unless GenAI's then agrees with it."""
    import openvino as ov

    name_true_class(folder, trust_remote_code)
    tokenizer = load_tokenizer(folder, trust_remote_code)
    for model, name in zip(_converted(tokenizer), TOKENIZER_XMLS, strict=True):
        ov.save_model(model, folder / name)
    _require_same_text_handling(folder, tokenizer)
    return tokenizer


def _converted(tokenizer: Any) -> Any:
    """The converter would join successive splits, as of digits and then of words, into one that differs."""
    import openvino_tokenizers
    from openvino_tokenizers import hf_parser
    from openvino_tokenizers.tokenizer_pipeline import RegexSplitStep, TokenizerPipeline

    word_steps = hf_parser.parse_byte_level_pretokenization_step

    def separate_steps(settings: dict[str, Any], individual_digits: bool = False) -> list[Any]:
        return [RegexSplitStep.digits_splitter()] * individual_digits + list(word_steps(settings))

    def punctuation(behaviour: str = "isolate") -> Any:
        return RegexSplitStep(_PUNCTUATION, invert=False, behaviour=behaviour)

    with (
        mock.patch.object(RegexSplitStep, "punctuation_splitter", punctuation),
        mock.patch.object(TokenizerPipeline, "merge_regex_split_steps"),
        mock.patch.object(hf_parser, "parse_byte_level_pretokenization_step", separate_steps),
    ):
        return openvino_tokenizers.convert_tokenizer(
            tokenizer, with_detokenizer=True, clean_up_tokenization_spaces=False
        )


def _require_same_text_handling(folder: Path, ours: Any) -> None:
    import openvino_genai as genai

    theirs, tokens = genai.Tokenizer(folder), ours(PROBE, verbose=False).input_ids
    if theirs.encode(PROBE).input_ids.data[0].tolist() != tokens:
        raise OvbenchError("GenAI's tokenizer gives other tokens than the model's.")
    if (
        theirs.decode(tokens).split()
        != ours.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).split()
    ):
        raise OvbenchError("GenAI's tokenizer gives other text than the model's.")
    if ours.chat_template:
        asked = ours.apply_chat_template(_QUESTION, tokenize=False, add_generation_prompt=True)
        if theirs.apply_chat_template(_QUESTION, True) != asked:
            raise OvbenchError("GenAI applies the chat template otherwise than transformers.")
