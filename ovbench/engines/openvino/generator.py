"""Greedy generation on a stateful graph, and the handover of its cache to a second one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovbench.runtime.graphs import keep_last_logits
from ovbench.runtime.inputs import Pass, input_shape, prompt_inputs
from ovbench.runtime.ir import IR, cache_input_name, read_ir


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


class OpenVinoGenerator:
    def __init__(self, decoder: Loaded, prefiller: Loaded | None = None) -> None:
        self._decoder = decoder
        self._prefiller = prefiller or decoder
        self.tokens: list[np.ndarray] = []
        self._earlier: list[np.ndarray] = []
        self.handovers_ms: list[float] = []

    @property
    def longest(self) -> list[np.ndarray]:
        """The tokens of this generation, or of the one before it while this one is not as far."""
        return max(self.tokens, self._earlier, key=len)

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

    def rewinder(self) -> Callable[[], None]:
        first = self.tokens[0]

        def rewind() -> None:
            self._earlier, self._cached = self.longest, self._prompt.shape[1]
            if (
                self._prefiller is self._decoder
            ):  # Otherwise the next token hands the prompt's cache over again.
                self._trim_cache(self._cached - 1)
                # The first token after a change of state makes room, which must not be timed.
                self.tokens, self._cached = [self._prompt[:, -1]], self._cached - 1
                self.decode()
            self.tokens = [first]

        return rewind

    def _trim_cache(self, length: int) -> None:
        ports = {port.name: port for port in self._decoder.ir.states}
        forward = Pass(len(self._prompt), 1, length)
        for state in self._decoder.request.query_state():
            shape = input_shape(ports[cache_input_name(state.name)], forward)
            whole = state.state
            state.state = ov.Tensor(np.ascontiguousarray(whole.data[tuple(map(slice, shape))]))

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
