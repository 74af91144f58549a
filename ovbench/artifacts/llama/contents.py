"""What a GGUF file holds, by its own metadata."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ovbench.artifacts.llama.library import load_model, vocabulary_size
from ovbench.system.errors import OvbenchError

SYNTHETIC_KEY = "ovbench.synthetic"
_FLOATS = ("F32", "F16", "BF16")
_NO_PRODUCT = re.compile(r"conv1d|\.conv\.|ssm_(a|d|norm)\b|\.bias$")
_CONFIG_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
}


class Contents(BaseModel):
    model: str
    type: str
    synthetic: bool = False
    config: dict[str, Any] = {}  # Under transformers' names.
    weight_bytes: int | None = None
    weight_bits: float | None = None  # This and the next are of the linear weights.
    linear_types: dict[str, float] = {}  # Their shares, the largest first.
    bytes_a_token: int = 0  # The weights that decoding reads.
    is_mixture: bool = False
    has_tokenizer: bool | None = None  # None where an older record does not say.
    names_imatrix: bool = False  # llama-quantize notes one, so a file without that note may have had it too.

    @property
    def int8_share(self) -> float:
        """llama.cpp rounds the input of every quantized layer to int8."""
        return round(sum(share for name, share in self.linear_types.items() if name not in _FLOATS), 6)

    @classmethod
    def unknown(cls, path: Path) -> "Contents":
        """Of a file that cannot be read."""
        stem = whole_name(path)
        return cls(model=_as_model_name(stem), type=stem)


def whole_name(path: Path) -> str:
    return re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)


def read_contents(parts: Sequence[Path]) -> Contents:
    """Call it in a child process."""
    import gguf

    # llama.cpp goes first, as it checks every count and offset, and the Python reader checks none.
    vocabulary = vocabulary_size(load_model(parts[0], vocabulary_only=True))
    readers = [gguf.GGUFReader(part) for part in parts]
    tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}

    def value(key: str) -> Any:
        field = readers[0].get_field(key)
        return field.contents() if field else None

    architecture = value("general.architecture")
    config = {ours: value(f"{architecture}.{theirs}") for ours, theirs in _CONFIG_KEYS.items()}
    config = {key: max(size) if isinstance(size, list) else size for key, size in config.items()}
    tables = {
        "position_embd.weight",
        "per_layer_token_embd.weight",
        *["token_embd.weight"] * ("output.weight" in tensors),
    }
    linear = [
        tensor
        for name, tensor in tensors.items()
        if len(tensor.shape) > 1 and name not in tables and not _NO_PRODUCT.search(name)
    ]
    if not (linear and vocabulary) or value(f"{architecture}.attention.causal") is False:
        raise OvbenchError("It holds no causal language model.")
    types: Counter[str] = Counter()
    for tensor in linear:
        types[tensor.tensor_type.name] += int(tensor.n_elements)
    chosen = (value(f"{architecture}.expert_used_count") or 1) / (value(f"{architecture}.expert_count") or 1)
    names = {
        file_type.value: file_type.name.partition("_")[2]
        for file_type in gguf.LlamaFileType
        if "_" in file_type.name
    }
    return Contents(
        model=_as_model_name(value("general.name") or whole_name(parts[0])),
        type=names.get(value("general.file_type")) or types.most_common(1)[0][0],
        has_tokenizer=value("tokenizer.ggml.model") not in (None, "none", "no_vocab"),
        names_imatrix=any(key.startswith("quantize.imatrix.") for key in readers[0].fields),
        is_mixture=chosen < 1,
        synthetic=bool(value(SYNTHETIC_KEY)),
        config={key: value for key, value in config.items() if isinstance(value, int)}
        | {"model_type": architecture, "vocab_size": vocabulary}
        | _recurrent_layers(tensors, config, value(f"{architecture}.ssm.inner_size")),
        weight_bytes=sum(int(tensor.n_bytes) for tensor in tensors.values()),
        weight_bits=8 * sum(int(tensor.n_bytes) for tensor in linear) / types.total(),
        linear_types={name: count / types.total() for name, count in types.most_common()},
        bytes_a_token=int(
            sum(tensor.n_bytes * (chosen if "_exps" in tensor.name else 1) for tensor in linear)
        ),
    )


def _recurrent_layers(names: Collection[str], config: dict[str, Any], inner: int | None) -> dict[str, Any]:
    """Those keep a state in place of keys and values."""
    recurrent = {
        int(name.split(".")[1]) for name in names if re.match(r"blk\.\d+\.(ssm_|shortconv|time_mix)", name)
    }
    kinds = [
        "mamba" if index in recurrent else "full_attention" for index in range(config["num_hidden_layers"])
    ]
    return {"layer_types": kinds, "mamba_expand": (inner or 0) / config["hidden_size"]} if recurrent else {}


def _as_model_name(name: str) -> str:
    """As a Hub id would give it, so that the file stands in one table with that model's variants."""
    return "-".join(name.rpartition("/")[2].lower().split()) or "model"
