"""The graph that GenAI compiles, with its cache, driven directly. GenAI hides logits and kernels."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from openvino._offline_transformations import paged_attention_transformation

from ovbench.artifacts.batching import SAMPLED_TOKENS, add_sampled_tokens, show_alibi
from ovbench.artifacts.convolutions import convolve_over_the_first_axis
from ovbench.artifacts.kernels.extension import Extension
from ovbench.artifacts.kernels.fusing import fuse
from ovbench.artifacts.loading import make_core
from ovbench.artifacts.server.deployment import BLOCK_TOKENS
from ovbench.models.attention import alibi_slopes

_INPUTS = {
    "input_ids", "position_ids", "past_lens", "max_context_len", "subsequence_begins", "block_indices_begins",
    "block_indices", "key_cache", "value_cache",
}  # fmt: skip
_OF_RECURRENT_LAYERS = re.compile(r"la\..*|\w+_state_table\.\d+")


def can_be_paged(xml: Path, library: Path | None) -> bool:
    """With no state but those that GenAI manages."""
    model = make_core(library).read_model(xml)
    try:
        paged_attention_transformation(model)
    except RuntimeError:
        return False
    names = (port.any_name for port in model.inputs if not _OF_RECURRENT_LAYERS.fullmatch(port.any_name))
    return {name.partition(".")[0] for name in names} == _INPUTS and not model.get_sinks()


class PagedModel:
    def __init__(
        self, xml: Path, library: Path | None, config: dict[str, Any], properties: dict[str, str]
    ) -> None:
        """`xml` is the stateful graph."""
        core = make_core(library)
        model = core.read_model(xml)
        convolve_over_the_first_axis(model)
        add_sampled_tokens(model)
        if slopes := alibi_slopes(config):
            show_alibi(model, slopes)
        if library:
            fuse(model, Extension(library))
        paged_attention_transformation(model)
        self.compiled = core.compile_model(model, "CPU", properties)
        self.request = self.compiled.create_infer_request()
        self._caches = [port for port in self.compiled.inputs if "_cache." in port.any_name]
        self._tables = [port for port in self.compiled.inputs if "_state_table." in port.any_name]
        self._blocks, self.is_recurrent = 0, bool(self._tables)
        self.reset()

    def reset(self, kept: int = 0, room: int = 0) -> None:
        """A single sequence may keep its first tokens, and ask for room for all of them."""
        self._cached = np.full(1, kept)  # The tokens of each sequence.
        self._reserve(-(-room // BLOCK_TOKENS))

    def feed(self, sequences: Sequence[np.ndarray], last: int | None = None) -> np.ndarray:
        """More tokens of each. Returns the logits of all, or of the `last` of each, until the next call."""
        counts = np.array(list(map(len, sequences)))
        past = np.broadcast_to(self._cached, counts.shape)
        self._cached = past + counts
        blocks, ends = -(-self._cached // BLOCK_TOKENS), counts.cumsum()
        self._reserve(len(sequences) * int(blocks.max()))
        sampled = np.add.outer(ends, np.arange(-last, 0)).ravel() if last else np.arange(ends[-1])
        values = {
            "input_ids": np.concatenate(sequences),
            "position_ids": np.concatenate(list(map(np.arange, past, self._cached))),
            "past_lens": past,
            "max_context_len": self._cached.max(),
            "subsequence_begins": [0, *ends],
            "block_indices_begins": [0, *blocks.cumsum()],
            # The sequences take the blocks in turn, so that a larger cache begins with the smaller one.
            "block_indices": np.concatenate([np.arange(n) * len(blocks) + at for at, n in enumerate(blocks)]),
            SAMPLED_TOKENS: sampled,
        }
        if self.is_recurrent:
            values |= self._of_recurrent_layers(past)
        for name, value in values.items():
            dtype = self.compiled.input(name).element_type.to_dtype()
            self.request.set_tensor(name, ov.Tensor(np.array(value, dtype)))
        logits = self.request.infer(share_outputs=True)["logits"][:, -1]
        return logits if len(logits) == len(sampled) else logits[sampled]

    def _of_recurrent_layers(self, past: np.ndarray) -> dict[str, Any]:
        """Each sequence has one row of each table, which a pass reads and then overwrites."""
        for port in () if past.any() else self._tables:
            table = ov.Tensor(port.element_type, [len(past), *port.partial_shape[1:].to_shape()])
            table.data[:] = 0
            self.request.set_tensor(port, table)
        return {
            "la.block_indices": np.arange(len(past)).repeat(2),
            "la.block_indices_begins": 2 * np.arange(len(past) + 1),
            "la.past_lens": past,
            "la.cache_interval": np.zeros(len(past)),
        }

    def _reserve(self, blocks: int) -> None:
        if blocks <= self._blocks:
            return
        blocks = max(blocks, self._blocks + self._blocks // 4)
        for port in self._caches:
            cache = ov.Tensor(port.element_type, [blocks, *port.partial_shape[1:].to_shape()])
            values = cache.data.reshape(-1)
            values[:] = 0
            if self._blocks:
                earlier = self.request.get_tensor(port).data.reshape(-1)
                values[: len(earlier)] = earlier
            self.request.set_tensor(port, cache)
        self._blocks = blocks
