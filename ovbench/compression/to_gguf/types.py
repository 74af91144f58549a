"""The GGUF types that ovbench makes."""

from typing import Annotated, Any

from pydantic import BeforeValidator

FLOAT_TYPES = ("F32", "F16", "BF16")
USUAL_TYPES = ("Q8_0", "Q4_0")
IMATRIX_WINDOWS, IMATRIX_LENGTH = 16, 128
# Roughly, for a weight, with the layers that llama.cpp keeps wider.
BITS = {
    "F32": 32, "F16": 16, "BF16": 16, "Q8_0": 8.5, "Q6_K": 6.6, "Q5_1": 6, "Q5_0": 5.5, "Q5_K_M": 5.7,
    "Q5_K_S": 5.5, "Q4_1": 5, "Q4_0": 4.5, "Q4_K_M": 4.9, "Q4_K_S": 4.6, "IQ4_NL": 4.6, "IQ4_XS": 4.3,
    "Q3_K_L": 4.3, "Q3_K_M": 3.9, "Q3_K_S": 3.5, "IQ3_M": 3.7, "IQ3_S": 3.5, "Q2_K": 3,
}  # fmt: skip
_ALIASES = {"FP32": "F32", "FP16": "F16", "Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}


def _known(given: object) -> str:
    name = str(given).upper()
    if (name := _ALIASES.get(name, name)) not in BITS:
        raise ValueError(f"ovbench makes {', '.join(BITS)}. Give a file of another type as a TARGET")
    return name


GgufType = Annotated[str, BeforeValidator(_known)]


# llama.cpp's name for each model type that ovbench converts.
ARCHITECTURES = {
    "llama": "llama", "mistral": "llama", "mixtral": "llama", "ministral3": "mistral3",
    "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3", "gemma4_text": "gemma4", "phi": "phi2", "phi3": "phi3",
    "granite": "granite", "granitemoe": "granitemoe", "granitemoehybrid": "granitehybrid",
    "gpt_oss": "gpt-oss", "gpt2": "gpt2", "mpt": "mpt",
}  # fmt: skip
CONVERTER = "Convert it with llama.cpp's convert_hf_to_gguf.py, and give the .gguf file as a TARGET."


def refusal(config: dict[str, Any]) -> str | None:
    if not config or config.get("model_type") in ARCHITECTURES:
        return None
    return (
        f"ovbench writes GGUF files for {', '.join(ARCHITECTURES)}, and this model is "
        f"{config.get('model_type')}. {CONVERTER}"
    )
