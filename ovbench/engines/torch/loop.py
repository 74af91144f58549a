"""Times one round of a workload in PyTorch, and prints it as a line of JSON."""

import argparse
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ovbench.engines.looping import Loop, random_prompt
from ovbench.engines.program import asked_work, program_parser, serve_or_print
from ovbench.engines.torch.devices import Cpu, Cuda
from ovbench.engines.torch.generator import TorchGenerator, try_methods
from ovbench.models.architecture import DTYPES, instantiate, load_pretrained
from ovbench.models.block_sizes import CHOSEN_KEYS, first_of
from ovbench.models.synthetic import centre_of, spread_of
from ovbench.system.console import format_bytes
from ovbench.system.errors import Cause, OvbenchError
from ovbench.system.files import read_json_object


def load_model(arguments: argparse.Namespace, device: Cpu) -> Any:
    settings = read_json_object(arguments.config)
    trust, dtype = arguments.trust_remote_code, DTYPES[arguments.dtype]

    def empty_model(place: str) -> Any:
        with torch.device(place):
            model = instantiate(arguments.model, settings, arguments.model or "the card", trust, dtype)
        model.tie_weights()
        return model

    outline = empty_model("meta")
    needed, free = sum(weight.nbytes for weight in outline.parameters()), device.free_bytes()
    if needed > free:
        raise OvbenchError(
            f"Out of memory: the weights take {format_bytes(needed)}, and {format_bytes(free)} is free. "
            "Use a 16-bit --dtype, or a smaller model, --batch or --context.",
            Cause.OUT_OF_MEMORY,
        )
    if not arguments.synthetic:
        return load_pretrained(arguments.model, arguments.revision, settings, arguments.dtype, trust).to(
            device.name
        )
    model, random = empty_model(device.name), torch.Generator(device.name).manual_seed(0)
    is_mixture = bool(first_of(settings, *CHOSEN_KEYS))
    for name, weight in model.named_parameters():
        centre, reach = centre_of(name, weight.shape), spread_of(name, weight.shape, is_mixture) * 3**0.5
        weight.uniform_(centre - reach, centre + reach, generator=random)
    return model


def load(arguments: argparse.Namespace) -> Loop | SimpleNamespace:
    torch.set_grad_enabled(False)
    device = Cuda() if arguments.device == "cuda" else Cpu()
    torch.set_num_threads(arguments.threads)
    started = time.perf_counter()
    model = load_model(arguments, device)
    load_ms = 1000 * (time.perf_counter() - started)
    capacity = arguments.context + (arguments.new_tokens or 1) - 1
    if arguments.try_methods:
        prompt = random_prompt(model.config.vocab_size, arguments.batch, arguments.context)
        attentions, modes = arguments.attention.split(","), arguments.mode.split(",")
        return SimpleNamespace(
            report=lambda: try_methods(model, attentions, modes, prompt, capacity, device.clock)
        )
    generator = TorchGenerator(model, arguments.attention, arguments.mode, capacity)

    def describe() -> dict[str, Any]:
        if not generator.logits.isfinite().all():
            raise OvbenchError(f"Its logits are not finite in {arguments.dtype}. Use --dtype bf16 or fp32.")
        is_graphed = device.name == "cuda" and arguments.mode == "compiled" and not _skipped_cuda_graphs()
        return {
            "load_ms": load_ms,
            "weight_bytes": sum(weight.nbytes for weight in model.parameters()),
            "bytes_per_pass": _bytes_per_pass(model, generator.cache, arguments.batch),
            "cuda_graphs": is_graphed and not _has_graph_breaks(),
            "in_pieces": arguments.mode == "compiled" and _has_graph_breaks(),
            **device.facts(),
        }

    work = asked_work(arguments, model.config.vocab_size)
    return Loop(generator, *work, describe, device.meter(), device.clock)


def _bytes_per_pass(model: Any, cache: Any, batch: int) -> int:
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables.discard(id(model.get_output_embeddings().weight))
    chosen = first_of(model.config.to_dict(), *CHOSEN_KEYS)
    weights = sum(
        round(
            weight.nbytes
            * (
                1 - (1 - chosen / len(weight)) ** batch
                if chosen and "expert" in name and weight.ndim == 3
                else 1
            )
        )
        for name, weight in model.named_parameters()
        if id(weight) not in tables
    )
    return weights + _bytes_in(cache)


def _bytes_in(cache: Any) -> int:
    """Keys, values and recurrent states, however the architecture nests them."""
    if isinstance(cache, torch.Tensor):
        return cache.nbytes if cache.ndim > 1 else 0
    if isinstance(cache, dict | list | tuple):
        return sum(map(_bytes_in, cache.values() if isinstance(cache, dict) else cache))
    return _bytes_in(vars(cache)) if type(cache).__name__.endswith(("Cache", "Layer")) else 0


def _skipped_cuda_graphs() -> bool:
    return bool(torch._dynamo.utils.counters["inductor"]["cudagraph_skips"])


def _has_graph_breaks() -> bool:
    return bool(torch._dynamo.utils.counters["graph_break"])


def main() -> None:
    parser = program_parser(__doc__)
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--model", help="A Hub id or a folder.")
    parser.add_argument("--revision")
    parser.add_argument("--synthetic", action="store_true", help="Make the weights on the device.")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--dtype", choices=DTYPES, required=True)
    parser.add_argument("--attention", required=True)
    parser.add_argument("--mode", required=True, help="dynamic, static or compiled.")
    parser.add_argument("--try-methods", action="store_true", help="Compare lists of attentions and modes.")
    parser.add_argument("--threads", type=int, required=True)
    serve_or_print(load, parser.parse_args())


if __name__ == "__main__":
    main()
