"""Speculative decoding in GenAI: tokens are guessed from the prompt, or by a small model."""

import sys
import tempfile
from pathlib import Path
from typing import Any

LOOKUP, OFF, AUTO = "lookup", "off", "auto"
USUAL_GUESSES = 2
# GenAI takes a small model's tokens unchecked if that has read a prompt before the large one. So each prompt
# must run in one pass, and the cache must have room for all of a request.
WHOLE_PROMPTS = sys.maxsize
_OF_A_TOKENIZER = ("openvino_*tokenizer.*", "*.json")
_LONGEST_MATCH = 3  # Of the last tokens, which lookup seeks in the earlier ones.


def draft_properties(draft: str | Path, tokenizer: Path, properties: dict[str, Any]) -> dict[str, Any]:
    """`draft` is lookup or a graph. `tokenizer` is a folder with that of the pipeline."""
    import openvino_genai as genai

    if draft == LOOKUP:
        return {"prompt_lookup": True}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)  # GenAI wants a tokenizer beside the graph.
        for file in (path for pattern in _OF_A_TOKENIZER for path in tokenizer.glob(pattern)):
            (folder / file.name).symlink_to(file.resolve())
        for suffix in (".xml", ".bin"):
            (folder / f"openvino_model{suffix}").symlink_to(Path(draft).with_suffix(suffix).resolve())
        if "extensions" in properties:  # Only a pipeline can give GenAI the kernel's library.
            genai.ContinuousBatchingPipeline(folder, genai.SchedulerConfig(), "CPU", properties)
        return {"draft_model": genai.draft_model(folder, "CPU")}


def guessing(draft: str | Path, tokens: int) -> dict[str, int]:
    """Settings of a request."""
    return {"num_assistant_tokens": tokens} | ({"max_ngram_size": _LONGEST_MATCH} if draft == LOOKUP else {})
