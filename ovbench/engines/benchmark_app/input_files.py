"""Valid .npy inputs for benchmark_app, which would otherwise fill masks and positions with noise."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ovbench.artifacts.inputs import input_values
from ovbench.artifacts.ir import Port
from ovbench.engines.benchmark_app.shapes import ShapeGroup
from ovbench.system.files import write_atomically


def write_inputs(case_folder: Path, ports: Sequence[Port], group: ShapeGroup, vocabulary: int) -> list[str]:
    """The entries of -i, with paths from `case_folder`. Cache inputs of one shape share a file."""
    forward, entries, written = group.forward, [], set()
    token_ids = np.random.default_rng(0).integers(vocabulary, size=(forward.batch, forward.tokens))
    for port in ports:
        shape = group.shapes[port.name]
        stem = f"cache_{port.element_type}_{'x'.join(map(str, shape))}" if port.is_cache else port.name
        entries.append(f"{port.name}:step/{stem}.npy")
        if stem not in written:
            written.add(stem)
            np.save(content := io.BytesIO(), input_values(port, shape, token_ids, forward.past))
            write_atomically(case_folder / f"step/{stem}.npy", content.getvalue())
    return entries
