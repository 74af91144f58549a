"""OpenVINO's two kinds of cache, for scoring."""

from collections.abc import Sequence

import numpy as np
import openvino as ov

from ovbench.artifacts.inputs import Pass, input_shape, prompt_inputs
from ovbench.artifacts.ir import IR, cache_input_name
from ovbench.artifacts.paged import PagedModel
from ovbench.artifacts.server.deployment import BLOCK_TOKENS
from ovbench.system.errors import OvbenchError


class PagedDecoder:
    takes_pieces = True

    def __init__(self, paged: PagedModel, *, is_quantized: bool) -> None:
        self._paged, self._is_quantized, self._length = paged, is_quantized, 0
        self.precision = _precision_of(paged.compiled)

    def rewind(self, kept: int, length: int) -> int:
        if self._paged.is_recurrent and kept < self._length:
            kept = 0
        if self._is_quantized and kept < self._length:
            kept -= kept % BLOCK_TOKENS  # A block's keys share their scales with the tokens that are dropped.
        self._paged.reset(kept, length)
        self._length = kept
        return kept

    def feed(self, tokens: np.ndarray, wanted: int) -> np.ndarray:
        self._length += len(tokens)
        return _require_rows(self._paged.feed([tokens], wanted), wanted)


class PagedBatches:
    """Several whole sequences at once. Those that grew by one token go on from the cache."""

    def __init__(self, paged: PagedModel) -> None:
        self._paged, self._fed = paged, list[list[int]]()

    def __call__(self, rows: Sequence[np.ndarray], last_only: bool) -> np.ndarray:
        goes_on = last_only and [row[:-1].tolist() for row in rows] == self._fed
        if not goes_on:
            self._paged.reset()
        self._fed = [row.tolist() for row in rows]
        return self._paged.feed([row[-1:] for row in rows] if goes_on else rows, 1 if last_only else None)


class StatefulDecoder:
    def __init__(self, compiled: ov.CompiledModel, ir: IR) -> None:
        self._request, self._ir, self._length = compiled.create_infer_request(), ir, 0
        self.precision, self.takes_pieces = _precision_of(compiled), _holds_keys_and_values(ir)
        self._can_trim = can_trim(compiled, ir)

    def rewind(self, kept: int, length: int) -> int:
        goes_on = kept == self._length and (self.takes_pieces or length == kept + 1)
        if kept and not goes_on and self._can_trim:
            trim_states(self._request, self._ir, 1, kept)
        elif not (kept and goes_on):
            self._request.reset_state()
            kept = 0
        self._length = kept
        return kept

    def feed(self, tokens: np.ndarray, wanted: int) -> np.ndarray:
        inputs = prompt_inputs(self._ir.inputs, tokens[None], self._length)
        self._length += len(tokens)
        return _require_rows(self._request.infer(inputs, share_outputs=True)["logits"][0, -wanted:], wanted)


def can_trim(compiled: ov.CompiledModel, ir: IR) -> bool:
    """OpenVINO crashes when a u4 cache is read or set."""
    types = [compiled.get_property(f"{part}_CACHE_PRECISION") for part in ("KEY", "VALUE")]
    return ov.Type.u4 not in types and _holds_keys_and_values(ir)


def trim_states(request: ov.InferRequest, ir: IR, batch: int, length: int) -> None:
    ports = {port.name: port for port in ir.states}
    for state in request.query_state():
        shape = input_shape(ports[cache_input_name(state.name)], Pass(batch, 1, length))
        whole = state.state
        state.state = ov.Tensor(np.ascontiguousarray(whole.data[tuple(map(slice, shape))]))


def _holds_keys_and_values(ir: IR) -> bool:
    """Those have a free batch and a free length."""
    return all(port.shape.count(None) == 2 for port in ir.states)


def _precision_of(compiled: ov.CompiledModel) -> str:
    return compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()


def _require_rows(logits: np.ndarray, wanted: int) -> np.ndarray:
    if len(logits) != wanted:
        raise OvbenchError(
            "This graph gives only the last token's logits. Score the variant that it came from."
        )
    return logits
