"""Writes a source as a GGUF file of floats, a tensor at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

from ovbench.artifacts.llama.contents import SYNTHETIC_KEY
from ovbench.compression.to_gguf.families import FAMILIES
from ovbench.compression.to_gguf.vocabulary import Vocabulary, find_vocabulary
from ovbench.models.architecture import DTYPES
from ovbench.models.meta_model import MetaModel, open_weights
from ovbench.models.slots import Slot
from ovbench.models.source import Source
from ovbench.system.console import Progress, warn
from ovbench.system.errors import InputError
from ovbench.system.model_files import has_tokenizer
from ovbench.text.tokenizer import load_tokenizer


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    is_matrix: bool = False  # llama.cpp takes all others in f32.


class Converter:
    def __init__(self, source: Source, trust_remote_code: bool) -> None:
        self.model = model = MetaModel(source, trust_remote_code)
        self._family = FAMILIES[source.config["model_type"]]
        self._described = self._family.describe(model.module)
        architecture = gguf.MODEL_ARCH[self._family.architecture.upper()]
        self._names = gguf.get_tensor_name_map(architecture, len(model.blocks))
        model.attach(open_weights(model))
        self.notes = list(self._described.notes)
        if model.is_quantized:
            self.notes.append("Its source is quantized already, so its weights were rounded twice.")
        self._vocabulary = self._find_vocabulary(trust_remote_code)

    def write(self, path: Path, float_type: str) -> None:
        writer, tensors = gguf.GGUFWriter(path, self._family.architecture), list(self._tensors())
        self._add_metadata(writer, float_type)
        types = [float_type if tensor.is_matrix else "F32" for tensor in tensors]
        for tensor, name in zip(tensors, types, strict=True):
            size = math.prod(tensor.shape) * DTYPES[name.lower()].itemsize
            stored = gguf.GGMLQuantizationType[name]
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f"), size, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        progress = Progress(f"Writing {len(tensors)} tensors as {float_type}", len(tensors))
        for tensor, name in zip(tensors, types, strict=True):
            values = self._in_their_order(tensor).to(DTYPES[name.lower()]).contiguous()
            if not all(bound.isfinite() for bound in values.aminmax()):
                raise InputError(f"{tensor.name} has values that {name} cannot hold. Use --gguf BF16 or F32.")
            writer.write_tensor_data(values.view(torch.uint8).numpy())
            progress.advance()
        writer.close()

    def tensor_name(self, name: str) -> str:
        """In GGUF, for one of transformers."""
        return self._names.get_name(name, (".weight", ".bias"))

    def _find_vocabulary(self, trust_remote_code: bool) -> Vocabulary | None:
        source = self.model.source
        if source.synthetic or not has_tokenizer(source.checkpoint):
            return None
        tokenizer = load_tokenizer(source.checkpoint, trust_remote_code)
        if not (found := find_vocabulary(tokenizer, self.model.head.outputs, self._family.architecture)):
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
        adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        for key, value in (sizes | self._described.keys).items():
            adders[type(value)](f"{self._family.architecture}.{key}", value)
        writer.add_name(model.source.name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if float_type == "F32" else f"MOSTLY_{float_type}"])
        writer.add_bool(SYNTHETIC_KEY, model.source.synthetic)
        if self._vocabulary:
            self._vocabulary.add_to(writer)
        else:
            writer.add_tokenizer_model("none")

    def _tensors(self) -> Iterator[_Tensor]:
        model, theirs = self.model, self.tensor_name
        for name, module in model.module.named_modules():
            if not isinstance(module, Slot):
                for key, values in module.named_parameters(name, recurse=False):
                    yield _Tensor(theirs(key), tuple(values.shape), values.detach)
            elif not (module is model.head and model.ties_head):
                read = functools.partial(model.weights.read_matrix, module.stored_as, module.transposed)
                yield _Tensor(theirs(f"{name}.weight"), (module.outputs, module.inputs), read, is_matrix=True)
                if module.biased:
                    read = functools.partial(model.weights.read, f"{name}.bias")
                    yield _Tensor(theirs(f"{name}.bias"), (module.outputs,), read)
        if factors := self._described.rope_factors:
            yield _Tensor("rope_freqs.weight", (len(factors),), functools.partial(torch.tensor, factors))

    def _in_their_order(self, tensor: _Tensor) -> torch.Tensor:
        values = tensor.read()
        if not (self._family.pairs_neighbours and tensor.name.split(".")[-2] in ("attn_q", "attn_k")):
            return values
        half = int(self._described.keys["rope.dimension_count"]) // 2
        return values.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
