"""Greedy generation on a stateful graph, and the handover of its cache to a second one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovbench.artifacts.graphs import keep_last_logits
from ovbench.artifacts.inputs import Pass, input_shape, input_values, prompt_inputs
from ovbench.artifacts.ir import IR, cache_input_name, read_ir
from ovbench.engines.openvino.decoders import can_trim, trim_states


@dataclass
class Loaded:
    ir: IR
    compiled: Any
    request: Any
    load_ms: float
    compile_ms: float

    @classmethod
    def from_file(cls, core: ov.Core, xml: Path, config: dict[str, str]) -> "Loaded":
        ir, started = read_ir(xml), time.perf_counter()
        model = core.read_model(xml)
        if ir.stateful:
            keep_last_logits(model)
        read = time.perf_counter()
        compiled = core.compile_model(model, "CPU", config)
        request = compiled.create_infer_request()
        return cls(ir, compiled, request, 1000 * (read - started), 1000 * (time.perf_counter() - read))

    def bind(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """Gives the request the inputs of a first pass, and returns them for changing in place."""
        tensors = {name: ov.Tensor(values) for name, values in prompt_inputs(self.ir.inputs, tokens).items()}
        self.request.set_tensors(tensors)
        return {name: tensor.data for name, tensor in tensors.items()}


class StepRepeater:
    """The stored graph takes its cache as inputs, so the same pass can run again and again."""

    def __init__(self, model: Loaded) -> None:
        self._model = model

    def reset(self) -> None:
        pass

    def prefill(self, prompt: np.ndarray) -> None:
        forward = Pass(len(prompt), 1, prompt.shape[1])
        for port in self._model.ir.inputs:
            values = input_values(port, input_shape(port, forward), prompt[:, -1:], forward.past)
            self._model.request.set_tensor(port.name, ov.Tensor(values))

    def decode(self) -> None:
        self._model.request.infer(share_outputs=True)

    def rewinder(self) -> Callable[[], None]:
        return self.reset

    def generated(self) -> list[list[int]]:
        return []


class OpenVinoGenerator:
    def __init__(self, decoder: Loaded, prefiller: Loaded | None = None) -> None:
        self._decoder = decoder
        self._prefiller = prefiller or decoder
        self.tokens: list[np.ndarray] = []
        self.handovers_ms: list[float] = []

    def generated(self) -> list[list[int]]:
        return np.stack(self.tokens, axis=1).tolist()

    def reset(self) -> None:
        self._prefiller.request.reset_state()
        self.tokens = []

    def prefill(self, prompt: np.ndarray) -> None:
        request = self._prefiller.request
        self._prefiller.bind(prompt)
        request.infer(share_outputs=True)
        self.tokens.append(request.get_tensor("logits").data[:, -1].argmax(axis=-1))
        self._prompt, self._cached = prompt, prompt.shape[1]

    def decode(self) -> None:
        self.feed_last_token()
        self._decoder.request.infer(share_outputs=True)
        self.tokens.append(self._decoder.request.get_tensor("logits").data[:, -1].argmax(axis=-1))

    def rewinder(self) -> Callable[[], None] | None:
        first = self.tokens[0]
        if not can_trim(self._decoder.compiled, self._decoder.ir):
            return None

        def rewind() -> None:
            self._cached = self._prompt.shape[1]
            # In a hybrid, the next token hands the prompt's cache over again.
            if self._prefiller is self._decoder:
                trim_states(self._decoder.request, self._decoder.ir, len(self._prompt), self._cached - 1)
                # The first token after a change of state makes room, which must not be timed.
                self.tokens, self._cached = [self._prompt[:, -1]], self._cached - 1
                self.decode()
            self.tokens = [first]

        return rewind

    def feed_last_token(self) -> None:
        if len(self.tokens) == 1:
            self._begin_decoding()
        # The inputs of one token stay bound to the request, and only their values change.
        request, bound = self._decoder.request, self._bound
        bound["input_ids"][:, 0] = self.tokens[-1]
        if "position_ids" in bound:
            bound["position_ids"][:] = self._cached
        self._cached += 1
        if "attention_mask" in bound:
            mask = np.ones((len(self.tokens[-1]), self._cached), bound["attention_mask"].dtype)
            request.set_tensor("attention_mask", ov.Tensor(mask))

    def _begin_decoding(self) -> None:
        request = self._decoder.request
        if self._prefiller is not self._decoder:
            started = time.perf_counter()
            cache = {cache_input_name(state.name): state for state in self._prefiller.request.query_state()}
            for state in request.query_state():
                state.state = cache[cache_input_name(state.name)].state
            self.handovers_ms.append(1000 * (time.perf_counter() - started))
        self._bound = self._decoder.bind(self.tokens[0][:, None])
