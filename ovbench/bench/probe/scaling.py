"""From the probe's measurements to the whole model's.

The products scale with the weights. Attention and the runtime's overhead do not, so they are taken out of
the probe's time and added for the whole model.
"""

from dataclasses import dataclass
from typing import Any

from ovbench.models.sizes import Sizes, cache_bytes, memory_to_run
from ovbench.results.fields import Keys, known
from ovbench.results.schema import LLAMA_CPP, Case
from ovbench.system.pace import bytes_a_second, seconds_for

_LEAST_SHARE = 0.3  # Of the probe's time, that counts as products.


@dataclass(frozen=True)
class _Costs:
    steps_a_pass: float
    steps_a_layer: float
    prompt_attention: float  # Its time over that of as many products in a large matrix.
    token_attention: float


_OPENVINO, _LLAMA_CPP = _Costs(4000, 1800, 2, 4), _Costs(2000, 120, 4, 4)


@dataclass(frozen=True)
class Work:
    """A case on a model of some shape."""

    config: dict[str, Any]
    case: Case

    @property
    def sizes(self) -> Sizes:
        return known(Sizes.of(self.config))

    @property
    def _costs(self) -> _Costs:
        return _LLAMA_CPP if self.case.engine == LLAMA_CPP else _OPENVINO

    @property
    def _prompt_tokens(self) -> int:
        return known(self.case.batch) * known(self.case.context)

    def prompt_products(self) -> float:
        sizes, skipped = self.sizes, 0.0
        if self.case.engine == LLAMA_CPP:  # Of the last block, only the last token goes past the keys.
            skipped = sizes.active_weights - sizes.width * (sizes.layers * sizes.width + sizes.cached_values)
        return self._prompt_tokens * (sizes.active_weights - skipped / sizes.layers)

    def rest_of_prompt(self) -> float:
        sizes = self.sizes
        attention = sizes.layers * sizes.width * known(self.case.context) * self._prompt_tokens
        return self._overhead() + seconds_for(products=self._costs.prompt_attention * attention)

    def rest_of_token(self) -> float:
        sizes, case = self.sizes, self.case
        cached = self._prompt_tokens + known(case.batch) * known(case.new_tokens) // 2
        reading = cache_bytes(sizes.cached_values, cached, case.kv_dtype) / bytes_a_second()
        attention = 2 * sizes.layers * sizes.width * cached
        return self._overhead() + max(reading, seconds_for(products=self._costs.token_attention * attention))

    def memory(self, weight_bytes: float) -> int:
        return memory_to_run(int(weight_bytes), self.config, self.case)

    def _overhead(self) -> float:
        return seconds_for(steps=self._costs.steps_a_pass + self.sizes.layers * self._costs.steps_a_layer)


@dataclass(frozen=True)
class Measured:
    prompt_seconds: float
    token_seconds: float
    weight_bytes: int
    memory_bytes: float
    expert_bytes: float = 0  # A probe has fewer experts, and they may have fewer bits than the rest.


def scaled(measured: Measured, probe: Work, full: Work) -> Keys:
    def seconds(whole: float, rest: float, factor: float, full_rest: float) -> float:
        products = max(whole - rest, _LEAST_SHARE * whole)
        return products * factor + full_rest * (whole - products) / rest

    prompt_factor = full.prompt_products() / probe.prompt_products()
    prompt = seconds(measured.prompt_seconds, probe.rest_of_prompt(), prompt_factor, full.rest_of_prompt())
    token_factor = full.sizes.token_weights / probe.sizes.token_weights
    token = seconds(measured.token_seconds, probe.rest_of_token(), token_factor, full.rest_of_token())
    ours, theirs = probe.sizes, full.sizes
    shared_factor = (theirs.weights - theirs.expert_weights) / (ours.weights - ours.expert_weights)
    weight_bytes = (measured.weight_bytes - measured.expert_bytes) * shared_factor
    weight_bytes += measured.expert_bytes * theirs.expert_weights / (ours.expert_weights or 1)
    runtime_bytes = measured.memory_bytes - probe.memory(measured.weight_bytes)
    return _keys(full, prompt, token, weight_bytes, runtime_bytes)


def unmeasured(work: Work, weight_bytes: int) -> Keys:
    """From the machine's pace alone. It is good to a factor of two or so, and only tells how long to wait."""
    sizes = work.sizes
    prompt = work.rest_of_prompt() + seconds_for(products=work.prompt_products())
    token = work.rest_of_token() + weight_bytes * sizes.token_weights / sizes.weights / bytes_a_second()
    return _keys(work, prompt, token, weight_bytes, 0)


def _keys(work: Work, prompt: float, token: float, weight_bytes: float, runtime_bytes: float) -> Keys:
    return {
        "estimated_tokens_per_s": known(work.case.batch) / token,
        "estimated_ttft_ms": 1000 * prompt,
        "estimated_memory_mb": (work.memory(weight_bytes) + runtime_bytes) / 1e6,
        "estimated_disk_mb": weight_bytes / 1e6,
    }
