"""Times one round of a workload in PyTorch, and prints it as a line of JSON. Scripts run this module."""

import argparse
import copy
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_LEAST_STEPS = 5


class Timer:
    def __init__(self, model: Any, seconds: float) -> None:
        self._model = model
        self._seconds = seconds

    def step(self, prompt: torch.Tensor) -> dict[str, Any]:
        cache = self._forward(prompt[:, :-1], None)[1].past_key_values
        latencies = self._repeat(lambda: self._forward(prompt[:, -1:], copy.deepcopy(cache))[0], _LEAST_STEPS)
        return {"step": _samples(latencies, len(prompt) / statistics.median(latencies))}

    def generate(self, prompt: torch.Tensor, new_tokens: int) -> dict[str, Any]:
        prefills = self._repeat(lambda: self._forward(prompt, None)[0], 1)
        # As with benchmark_app, the prompt's last token goes alone, to warm the one-token kernels.
        output = self._forward(prompt[:, -1:], self._forward(prompt[:, :-1], None)[1].past_key_values)[1]
        steps = []
        for _ in range(new_tokens - 1):
            latency, output = self._forward(output.logits[:, -1:].argmax(-1), output.past_key_values)
            steps.append(latency)
        return {
            "prefill": _samples(prefills, prompt.numel() / statistics.median(prefills)),
            "decode": _samples(steps, len(prompt) * len(steps) / sum(steps)),
        }

    def _repeat(self, timed_pass: Callable[[], float], least: int) -> list[float]:
        timed_pass()
        latencies: list[float] = []
        deadline = time.perf_counter() + self._seconds
        while len(latencies) < least or time.perf_counter() < deadline:
            latencies.append(timed_pass())
        return latencies

    def _forward(self, tokens: torch.Tensor, cache: Any) -> tuple[float, Any]:
        last_only = {"logits_to_keep": 1} if self._model._supports_logits_to_keep() else {}
        self._wait_for_device()
        started = time.perf_counter()
        output = self._model(tokens, past_key_values=cache, use_cache=True, **last_only)
        self._wait_for_device()
        return 1000 * (time.perf_counter() - started), output

    def _wait_for_device(self) -> None:
        if self._model.device.type == "cuda":
            torch.cuda.synchronize()


def _samples(latencies_ms: list[float], tokens_per_ms: float) -> dict[str, Any]:
    return {"latencies_ms": latencies_ms, "passes": len(latencies_ms), "tokens_per_s": 1000 * tokens_per_ms}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--revision")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--dtype", choices=DTYPES, required=True)
    parser.add_argument("--workload", choices=("step", "generate"), required=True)
    for count in ("--batch", "--context", "--new-tokens", "--threads", "--seconds"):
        parser.add_argument(count, type=int)
    parser.add_argument("--trust-remote-code", action="store_true")
    return parser.parse_args()


@torch.inference_mode()
def main() -> None:
    arguments = _parse_arguments()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no CUDA device.")
    logging.disable_progress_bar()
    torch.set_num_threads(arguments.threads)
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model,
        revision=arguments.revision,
        dtype=DTYPES[arguments.dtype],
        trust_remote_code=arguments.trust_remote_code,
    ).to(arguments.device)
    seeded = torch.Generator().manual_seed(0)
    prompt = torch.randint(
        model.config.vocab_size, (arguments.batch, arguments.context), generator=seeded
    ).to(model.device)
    timer = Timer(model, arguments.seconds)
    phases = (
        timer.step(prompt) if arguments.workload == "step" else timer.generate(prompt, arguments.new_tokens)
    )
    properties = {
        "device": torch.cuda.get_device_name() if arguments.device == "cuda" else "cpu",
        "attention": model.config._attn_implementation,
        "weight_bytes": sum(weight.nbytes for weight in model.parameters()),
    }
    print(json.dumps({"phases": phases, "properties": properties}))


if __name__ == "__main__":
    main()
