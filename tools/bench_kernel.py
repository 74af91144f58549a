"""Times the sparse kernel against OpenVINO's dense w8a8, interleaved, on a chain of square layers.

Dense layers run in both of OpenVINO's int8 forms: MatMul, as NNCF writes it, and 1x1 convolutions.
"""

import argparse
import os
import statistics
import time
from typing import Any

import numpy as np

from ovbench.kernels.build import kernel_library
from ovbench.results.statistics import paired_speedup
from ovbench.system.bandwidth import measure_bandwidth
from ovbench.system.machine import this_machine

PATTERNS = ("windowed70", "windowed50", "2:4", "unstructured70", "full-range70")
DENSE_FORMS = ("matmul", "convolution")


def sparse_weights(pattern: str, size: int) -> np.ndarray:
    import torch

    from ovbench.compression.prune import masks

    saliency = torch.rand(size, size, generator=torch.Generator().manual_seed(0))
    if pattern == "2:4":
        keep = masks.keep_n_of_m(saliency, 2, 4)
    elif pattern.startswith("unstructured"):
        keep = saliency >= int(pattern[-2:]) / 100
    else:
        keep = masks.keep_windowed(saliency, int(pattern[-2:]) / 100)
    random = np.random.default_rng(0)
    magnitudes = random.integers(1, 128 if pattern.startswith("full") else 64, (size, size))
    return (magnitudes * random.choice([-1, 1], (size, size)) * keep.numpy()).astype(np.int8)


def chain(form: str, weights: np.ndarray, layers: int) -> tuple[Any, int]:
    """A request of a compiled chain, and the bytes of weights that a pass reads. No two layers are equal."""
    import openvino as ov
    import openvino.opset13 as ops

    from ovbench.kernels.extension import Extension

    size, extension = len(weights), Extension(kernel_library())
    scales = 1 / np.linalg.norm(weights.astype(np.float32), axis=1, keepdims=True)
    bounds = [np.float32(bound) for bound in (-4, 4, 0, 8)]  # Unsigned, as in the recipes.
    x = source = ops.parameter([1, -1, size], np.float32)
    read = 0
    for layer in range(layers):
        own = np.roll(weights, 16 * layer, axis=0)
        if form == "sparse":
            own = extension.pack(own, scales)
            x = extension.linear(x.output(0), [ops.constant(own)], [size])
        elif form == "matmul":
            scaled = ops.multiply(ops.convert(ops.constant(own), np.float32), scales)
            x = ops.matmul(ops.fake_quantize(x, *bounds, 256), scaled, False, True)
        else:
            scaled = ops.multiply(ops.convert(ops.constant(own[..., None]), np.float32), scales[..., None])
            swap = np.array([0, 2, 1])
            channels = ops.transpose(ops.fake_quantize(x, *bounds, 256), swap)
            x = ops.transpose(ops.convolution(channels, scaled, [1], [0], [0], [1]), swap)
        read += own.nbytes
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    return ov.Core().compile_model(ov.Model([x], [source]), "CPU", settings).create_infer_request(), read


def milliseconds(request: Any, x: np.ndarray) -> float:
    times = []
    for _ in range(5 if x.shape[1] == 1 else 1):
        started = time.perf_counter()
        request.infer([x])
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patterns", nargs="+", default=PATTERNS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 128])
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--avx2", action="store_true", help="Force AVX2 on both sides.")
    options = parser.parse_args()
    if options.avx2:
        os.environ |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "OVBENCH_SPARSE_PATH": "avx2"}

    bandwidth = measure_bandwidth(this_machine().default_threads("latency"))
    print(f"{this_machine().label}; memory reads at {bandwidth / 1e9:.1f} GB/s\n")
    print("| pattern | bytes a weight | tokens | ms | against MatMul | against convolution | of bandwidth |")
    print("|---|--:|--:|--:|---|---|--:|")
    dense = sparse_weights("unstructured00", options.size)
    requests = {form: chain(form, dense, options.layers)[0] for form in DENSE_FORMS}
    for pattern in options.patterns:
        requests["sparse"], read = chain("sparse", sparse_weights(pattern, options.size), options.layers)
        for tokens in options.tokens:
            x = np.random.default_rng(0).standard_normal((1, tokens, options.size), np.float32)
            _warm_up, *rounds = [
                {form: milliseconds(request, x) for form, request in requests.items()}
                for _ in range(options.rounds + 1)
            ]
            times = {form: [measured[form] for measured in rounds] for form in requests}
            ratios = [paired_speedup(times[form], times["sparse"]) for form in DENSE_FORMS]
            median = statistics.median(times["sparse"])
            print(
                f"| {pattern} | {read / options.layers / options.size**2:.2f} | {tokens} | {median:.1f} | "
                + " | ".join("{:.2f}x ({:.2f}-{:.2f})".format(*ratio) for ratio in ratios)
                + f" | {read / median * 1000 / bandwidth:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
