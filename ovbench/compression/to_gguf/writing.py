"""Writes a source as a GGUF file of floats, a tensor at a time."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from ovbench.artifacts.llama.contents import SYNTHETIC_KEY
from ovbench.compression.to_gguf.description import require
from ovbench.compression.to_gguf.families import describe
from ovbench.compression.to_gguf.tensors import Tensor, tensors_of
from ovbench.compression.to_gguf.vocabulary import Vocabulary, find_vocabulary
from ovbench.models.architecture import DTYPES
from ovbench.models.meta_model import MetaModel, open_weights
from ovbench.models.source import Source
from ovbench.system.console import Progress, warn
from ovbench.system.errors import InputError
from ovbench.system.model_files import has_tokenizer
from ovbench.text.tokenizer import load_tokenizer

_OF_EXPERTS = {
    f"experts.{role}_proj.{part}": f"ffn_{role}_exps.{part}"
    for role in ("gate", "up", "down")
    for part in ("weight", "bias")
} | {"mlp.gate.weight": "ffn_gate_inp.weight"}


class Converter:
    def __init__(self, source: Source, trust_remote_code: bool) -> None:
        self.model = model = MetaModel(source, trust_remote_code)
        self._described = describe(model.module)
        self._architecture = self._described.architecture
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self._architecture)
        self._names = gguf.get_tensor_name_map(architecture, len(model.blocks))
        model.attach(open_weights(model))
        self.notes = list(self._described.notes)
        if model.is_quantized:
            self.notes.append("Its source is quantized already, so its weights were rounded twice.")
        self._vocabulary = self._find_vocabulary(trust_remote_code)

    def write(self, path: Path, float_type: str) -> None:
        writer, tensors = gguf.GGUFWriter(path, self._architecture), list(self._tensors())
        self._add_metadata(writer, float_type)
        types = [float_type if tensor.is_matrix else "F32" for tensor in tensors]
        for tensor, name in zip(tensors, types, strict=True):
            size = math.prod(tensor.shape) * DTYPES[name.lower()].itemsize
            stored = gguf.GGMLQuantizationType[name]
            writer.add_tensor_info(self._name_of(tensor), tensor.shape, np.dtype("f"), size, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        progress = Progress(f"Writing {len(tensors)} tensors as {float_type}", len(tensors))
        for tensor, name in zip(tensors, types, strict=True):
            values = tensor.read(DTYPES[name.lower()])
            if not all(bound.isfinite() for bound in values.aminmax()):
                raise InputError(f"{tensor.name} has values that {name} cannot hold. Use --gguf BF16 or F32.")
            writer.write_tensor_data(values.view(torch.uint8).numpy())
            progress.advance()
        writer.close()

    def importance(self, means: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """By the names and in the order that the file has, from those of the layers."""
        found = {}
        for tensor in (tensor for tensor in self._tensors() if tensor.layers and tensor.layers[0] in means):
            values = np.concatenate([means[layer] for layer in tensor.layers])
            found[self._name_of(tensor)] = (
                values if tensor.input_order is None else values[tensor.input_order]
            )
        return found

    def _name_of(self, tensor: Tensor) -> str:
        name, block = tensor.name, re.search(r"\.(\d+)\.", tensor.name)
        if name.startswith(("blk.", "rope_")):
            return name
        for end, theirs in (_OF_EXPERTS | self._described.names).items():
            if block and name.endswith(f".{end}"):
                return f"blk.{block[1]}.{theirs}"
        require(found := self._names.get_name(name, (".weight", ".bias")), f"the tensor {name}")
        return found

    def _find_vocabulary(self, trust_remote_code: bool) -> Vocabulary | None:
        source = self.model.source
        if source.synthetic or not has_tokenizer(source.checkpoint):
            return None
        tokenizer = load_tokenizer(source.checkpoint, trust_remote_code)
        if not (found := find_vocabulary(tokenizer, self.model.head.outputs, self._architecture)):
            warn(
                "The GGUF files get no tokenizer, as none of llama.cpp's gives the source's tokens. "
                "They can be timed and scored. To deploy one, use llama.cpp's convert_hf_to_gguf.py."
            )
        return found

    def _add_metadata(self, writer: Any, float_type: str) -> None:
        model = self.model
        sizes = {
            "vocab_size": model.head.outputs,
            "embedding_length": model.head.inputs,
            "block_count": len(model.blocks),
            "feed_forward_length": model.blocks[0].slots[-1].inputs,
            "attention.head_count": model.module.config.num_attention_heads,
        }
        for mixture in model.mixtures[:1]:
            sizes |= {
                "expert_count": len(mixture.experts),
                "expert_used_count": mixture.chosen,
                **dict.fromkeys(
                    ("feed_forward_length", "expert_feed_forward_length"), mixture.experts[0][0].outputs
                ),
            }
        adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        adders |= {bool: writer.add_bool, list: writer.add_array}
        for key, value in (sizes | self._described.keys).items():
            adders[type(value)](f"{self._architecture}.{key}", value)
        writer.add_name(model.source.name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if float_type == "F32" else f"MOSTLY_{float_type}"])
        writer.add_bool(SYNTHETIC_KEY, model.source.synthetic)
        if self._vocabulary:
            self._vocabulary.add_to(writer)
        else:
            writer.add_tokenizer_model("none")

    def _tensors(self) -> Iterator[Tensor]:
        changes = self._described.changes
        for tensor in tensors_of(self.model):
            end = next((end for end in changes if tensor.name.endswith(end)), None)
            yield from changes[end](tensor) if end else [tensor]
        yield from self._described.extra
