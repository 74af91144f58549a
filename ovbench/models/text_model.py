"""The text model inside a checkpoint that also sees images or hears. Its other parts are left out."""

import re
from typing import Any

# From the names of its tensors there to those that it has by itself.
_WITHIN = r"^(?:(?:model|thinker)\.)*"
TEXT_NAMES = {
    rf"{_WITHIN}(?:(?:language_model|text_model|llm)\.)?lm_head\.": "lm_head.",
    rf"{_WITHIN}(?:language_model|text_model|llm|thinker)\.(?:model\.)?": "model.",
}
_TEXT_KEYS = ("text_config", "llm_config", "language_config", "thinker_config")
_OTHER_SENSES = ("vision_config", "audio_config")
_GENERATING = (
    "ForConditionalGeneration",
    "ForCausalLM",
    "ForImageTextToText",
    "ForMultimodalLM",
    "ChatModel",
)
_SHARED = ("eos_token_id", "torch_dtype", "dtype")
# Their positions have three axes, which are the same for text. They are then the plain model of their family.
_WITH_IMAGE_POSITIONS = re.compile(r"(qwen\d)(?:_5)?_(?:vl|omni)(_moe)?(?:_text)?")


def text_part(config: dict[str, Any]) -> dict[str, Any] | None:
    """Its config, or None where the checkpoint is a text model alone, or generates none."""
    generates = all(str(name).endswith(_GENERATING) for name in config.get("architectures") or ())
    inner = next((config[key] for key in _TEXT_KEYS if isinstance(config.get(key), dict)), None)
    if not generates or config.get("is_encoder_decoder"):
        return None
    if inner is None:  # Older ones keep the text model's keys at the top.
        is_flat = _WITH_IMAGE_POSITIONS.fullmatch(str(config.get("model_type")))
        return _plain(config) if is_flat else None
    text = {key: config[key] for key in _SHARED if key in config} | (text_part(inner) or inner)
    text.setdefault("model_type", f"{config.get('model_type')}_text")
    # A head that the checkpoint holds is used whatever this says.
    ties = [part["tie_word_embeddings"] for part in (config, text) if "tie_word_embeddings" in part]
    return _plain(text) | {"tie_word_embeddings": any(ties or [True])}


def is_of_the_text_model(name: str) -> bool:
    """Of a tensor, after TEXT_NAMES. One that has no place outside the blocks belongs to another part."""
    return name.startswith("model.layers.")


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    text = {key: value for key, value in config.items() if key not in ("architectures", *_OTHER_SENSES)}
    if family := _WITH_IMAGE_POSITIONS.fullmatch(str(text["model_type"])):
        text["model_type"] = family.expand(r"\1\2")
        for key in (key for key in ("rope_scaling", "rope_parameters") if text.get(key)):
            text[key] = {
                name: "default" if value == "mrope" else value
                for name, value in text[key].items()
                if "mrope" not in name and name != "interleaved"
            }
    return text
