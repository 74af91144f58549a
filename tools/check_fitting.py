"""Builds w4a8 with one step left out at a time, and scores each on text that none was calibrated on.

Give a text that is not the one that figures are scored on. Its last tenth is held out.
"""

import argparse
import contextlib
from pathlib import Path
from unittest import mock

import torch

import ovbench
from ovbench.compression.fit import blocks, gptq, grid
from ovbench.system.scratch import scratch_folder

AS_IT_IS = contextlib.nullcontext()
TRIALS = {
    "all steps": ({}, AS_IT_IS),
    "no 5-bit layers": ({"quantize.five_bits": "false"}, AS_IT_IS),
    "no sensitivity": (
        {},
        mock.patch.object(
            blocks, "estimate_sensitivity", lambda model, _: {slot: slot.size for slot in model.block_slots}
        ),
    ),
    "no factors": (
        {},
        mock.patch.object(blocks, "smoothing_factors", lambda _, inputs: torch.ones_like(inputs)),
    ),
    "no clipping": ({}, mock.patch.object(grid, "_CLIPPINGS", (1.0,))),
    "no care for sinks": ({}, mock.patch.object(gptq, "_SINK_SHARE", 0)),
    "no error compensation": (
        {},
        mock.patch.object(gptq.Gptq, "round", lambda _, matrix, on: on.nearest(matrix)),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8)
    arguments = parser.parse_args()
    text = arguments.text.read_text()
    with scratch_folder() as folder:
        seen, held_out = folder / "seen.txt", folder / "held-out.txt"
        seen.write_text(text[: len(text) * 9 // 10])
        held_out.write_text(text[len(text) * 9 // 10 :])
        # The patches must reach the build, so it runs in this process.
        in_process = mock.patch("ovbench.compression.variants.call_in_child", lambda f, *a, **k: f(*a, **k))
        for number, (keys, patch) in enumerate(TRIALS.values()):
            with patch, in_process:
                ovbench.compress(
                    arguments.source, "w4a8", out=folder, calibration=seen, set=keys, name=str(number)
                )
        scoring = {"data": held_out, "windows": arguments.windows, "inference_precision": "f32"}
        rows = ovbench.evaluate(
            sorted(folder.glob("*/[0-9]")), kernel="packed", results=folder / "results", **scoring
        )
    for name, row in zip(TRIALS, rows, strict=True):
        print(f"{name:24} KL {row['kl_divergence']:.4f}  perplexity {row['perplexity_increase']:+.1%}")


if __name__ == "__main__":
    main()
