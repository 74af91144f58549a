"""Times each of the kernel's formats against OpenVINO on the same weights, by turns, on square layers."""

import argparse
import os
import statistics
from typing import Any

import numpy as np

from ovbench.artifacts.kernels.build import kernel_library
from ovbench.engines.looping import wall_clock
from ovbench.results.statistics import paired_speedup
from ovbench.system.bandwidth import measure_bandwidth
from ovbench.system.machine import this_machine

# Bits and the pattern of zeros.
FORMATS = {
    "int4": (4, None),
    "int4-2of4": (4, "2:4"),
    "int8": (8, None),
    "int8-sparse70": (8, 0.7),
    "int8-sparse50": (8, 0.5),
}
GROUP = 64


def some_weights(name: str, size: int) -> np.ndarray:
    import torch

    from ovbench.compression.prune import masks

    (bits, pattern), random = FORMATS[name], np.random.default_rng(0)
    weights = random.integers(1, 8 if bits == 4 else 64, (size, size)) * random.choice([-1, 1], (size, size))
    if pattern:
        saliency = torch.rand(size, size, generator=torch.Generator().manual_seed(0))
        keep = (
            masks.keep_n_of_m(saliency, 2, 4) if pattern == "2:4" else masks.keep_windowed(saliency, pattern)
        )
        weights *= keep.numpy()
    return weights.astype(np.int8)


def stock_layer(x: Any, weights: np.ndarray, bits: int, as_convolution: bool) -> Any:
    """As the recipes write it."""
    import openvino as ov
    import openvino.opset13 as ops

    from ovbench.artifacts.ir_writer import pack_codes

    size, scale = len(weights), 1 / np.linalg.norm(weights[0].astype(np.float32))
    if bits == 4:
        codes = ov.Tensor(ov.Type.i4, [size, size // GROUP, GROUP])
        codes.data.view(np.uint8)[:] = pack_codes(weights & 15, 4)
        scales = (scale * np.random.default_rng(0).uniform(0.9, 1.1, (size, size // GROUP, 1))).astype("f2")
        scaled = ops.reshape(
            ops.multiply(ops.convert(ops.constant(codes), "f16"), scales), [size, size], False
        )
        return ops.matmul(x, ops.convert(scaled, "f32"), False, True)
    rounded = ops.fake_quantize(x, *map(np.float32, (-4, 4, 0, 8)), 256)
    stored, swap = weights[..., None] if as_convolution else weights, np.array([0, 2, 1])
    scales = np.full((size, 1, 1)[: stored.ndim], scale, np.float32)
    scaled = ops.multiply(ops.convert(ops.constant(stored), "f32"), scales)
    if not as_convolution:
        return ops.matmul(rounded, scaled, False, True)
    return ops.transpose(ops.convolution(ops.transpose(rounded, swap), scaled, [1], [0], [0], [1]), swap)


def chain(name: str, options: argparse.Namespace, *, ours: bool) -> tuple[Any, int]:
    """A request of a compiled chain, and the bytes that our kernel reads. No two layers are equal."""
    import openvino as ov
    import openvino.opset13 as ops

    from ovbench.artifacts.kernels.extension import Extension
    from ovbench.artifacts.kernels.layers import read_layer

    extension, weights, bits = Extension(kernel_library()), some_weights(name, options.size), FORMATS[name][0]
    x = source = ops.parameter([1, -1, options.size], np.float32)
    read, as_convolution = 0, not ours and (options.avx2 or this_machine().has_avx2_only)
    for index in range(options.layers):
        rolled = np.roll(weights, 16 * index, axis=0)
        if ours:
            layer = read_layer(stock_layer(source, rolled, bits, False))
            packed = layer.pack(extension, rolled & 15 if bits == 4 else rolled, skips_zeros=True).content
            x, read = (
                extension.linear(x.output(0), [ops.constant(packed)], [options.size]),
                read + packed.nbytes,
            )
        else:
            x = stock_layer(x, rolled, bits, as_convolution)
    return ov.Core().compile_model(ov.Model([x], [source]), "CPU").create_infer_request(), read


def milliseconds(request: Any, x: np.ndarray) -> float:
    return statistics.median(
        wall_clock(lambda: request.infer([x])) for _ in range(5 if x.shape[1] <= 16 else 1)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 256])
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--avx2", action="store_true", help="Force AVX2 on both sides.")
    options = parser.parse_args()
    if options.avx2:
        os.environ |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "OVBENCH_SPARSE_PATH": "avx2"}

    bandwidth = measure_bandwidth(this_machine().default_threads("latency"))
    print(f"{this_machine().label}; memory reads at {bandwidth / 1e9:.1f} GB/s\n")
    print("| format | bytes a weight | tokens | ms | against OpenVINO | of bandwidth |")
    print("|---|--:|--:|--:|---|--:|")
    for name in options.formats:
        (stock, _), (ours, read) = (chain(name, options, ours=ours) for ours in (False, True))
        for tokens in options.tokens:
            x = np.random.default_rng(0).standard_normal((1, tokens, options.size), np.float32)
            _warm_up, *rounds = [
                (milliseconds(stock, x), milliseconds(ours, x)) for _ in range(options.rounds + 1)
            ]
            theirs, packed = zip(*rounds, strict=True)
            median, ratio = (
                statistics.median(packed),
                "{:.2f}x ({:.2f}-{:.2f})".format(*paired_speedup(theirs, packed)),
            )
            print(
                f"| {name} | {read / options.layers / options.size**2:.2f} | {tokens} | {median:.1f} | "
                f"{ratio} | {read / median * 1000 / bandwidth:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
