"""Builds w4a8 with one step left out at a time, and scores each on text that none was calibrated on.

Give a text that is not the one that figures are scored on. Its last tenth is held out.
"""

import argparse
import contextlib
import dataclasses
from pathlib import Path
from unittest import mock

import torch

import ovbench
from ovbench.compression.fit.gptq import Gptq, HeldOut
from ovbench.system.scratch import scratch_folder

_of = Gptq.of


def _in_plain_order(*arguments):
    with mock.patch.object(torch.Tensor, "argsort", lambda values, **_: torch.arange(len(values))):
        return _of(*arguments)


def _without_drift(*arguments):
    gptq = _of(*arguments)
    return dataclasses.replace(gptq, drift=torch.zeros_like(gptq.drift))


def _to_nearest(_gptq, matrix, grid, _is_kept):
    return grid.nearest(matrix)


UNTUNED = {"quantize.tuning_epochs": 0}
TRIALS = {
    "all steps": ({}, contextlib.nullcontext()),
    "no tuning": (UNTUNED, contextlib.nullcontext()),
    "no tuning, no 8-bit layers": (UNTUNED | {"quantize.bits": "null"}, contextlib.nullcontext()),
    "no tuning, no aim at the float outputs": (UNTUNED, mock.patch.object(Gptq, "of", _without_drift)),
    "no tuning, no check of that aim": (
        UNTUNED,
        mock.patch.object(HeldOut, "share_that_helps", lambda *_: 1),
    ),
    "no tuning, no order of importance": (UNTUNED, mock.patch.object(Gptq, "of", _in_plain_order)),
    "no tuning, no clipping": (UNTUNED, mock.patch("ovbench.compression.fit.grid._CLIPPINGS", (1.0,))),
    "no tuning, no error compensation": (UNTUNED, mock.patch.object(Gptq, "round", _to_nearest)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("text", type=Path)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--windows", type=int, default=8)
    arguments = parser.parse_args()
    text = arguments.text.read_text()
    with scratch_folder() as folder:
        (folder / "seen.txt").write_text(text[: len(text) * 9 // 10])
        (folder / "held-out.txt").write_text(text[len(text) * 9 // 10 :])
        # The patches must reach the build, so it runs in this process.
        in_process = mock.patch("ovbench.compression.variants.call_in_child", lambda f, *a, **k: f(*a, **k))
        for number, (_, (keys, patch)) in enumerate(TRIALS.items()):
            settings = keys | {"calibration.samples": arguments.samples}
            with patch, in_process:
                ovbench.compress(
                    arguments.source,
                    "w4a8",
                    out=folder,
                    calibration=folder / "seen.txt",
                    set=settings,
                    name=str(number),
                )
        scoring = {
            "data": folder / "held-out.txt",
            "windows": arguments.windows,
            "inference_precision": "f32",
        }
        rows = ovbench.evaluate(
            sorted(folder.glob("*/[0-9]")), kernel="stock", results=folder / "results", **scoring
        )
    for name, row in zip(TRIALS, rows, strict=True):
        print(f"{name:40} KL {row['kl_divergence']:.4f}  perplexity {row['perplexity_increase']:+.1%}")


if __name__ == "__main__":
    main()
