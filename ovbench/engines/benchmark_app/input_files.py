"""Valid .npy inputs for benchmark_app, which would otherwise fill masks and positions with noise."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ovbench.engines.shapes import ShapeGroup
from ovbench.runtime.inputs import input_values
from ovbench.runtime.ir import Port
from ovbench.system.files import write_atomically


def write_inputs(
    case_folder: Path, name: str, ports: Sequence[Port], groups: Sequence[ShapeGroup], vocabulary: int
) -> list[str]:
    """The entries of -i, with paths from `case_folder`. Cache inputs of one shape share a file."""
    random = np.random.default_rng(0)
    token_ids = [
        random.integers(vocabulary, size=(group.forward.batch, group.forward.tokens)) for group in groups
    ]
    entries, written = [], set()
    for port in ports:
        shape = "x".join(map(str, groups[0].shapes[port.name]))
        stem = f"{name}/cache_{port.element_type}_{shape}" if port.is_cache else f"{name}/{port.name}"
        # benchmark_app takes a folder's files in alphabetical order, one for each group.
        files = (
            [f"{stem}.npy"]
            if len(groups) == 1
            else [f"{stem}/{index:06}.npy" for index in range(len(groups))]
        )
        entries.append(f"{port.name}:{files[0] if len(groups) == 1 else stem}")
        if stem in written:
            continue
        written.add(stem)
        for file, group, ids in zip(files, groups, token_ids, strict=True):
            content = io.BytesIO()
            np.save(content, input_values(port, group.shapes[port.name], ids, group.forward.past))
            write_atomically(case_folder / file, content.getvalue())
    return entries
