"""Perplexity over consecutive windows: each starts afresh, and predicts all but its first token."""

from pathlib import Path

import numpy as np

from ovbench.console import Progress
from ovbench.errors import OvbenchError
from ovbench.runtime.inputs import prompt_inputs
from ovbench.runtime.ir import IR
from ovbench.runtime.loading import make_core

_ROWS_AT_ONCE = 64


def window_losses(
    ir: IR, library: Path | None, windows: np.ndarray, config: dict[str, str], title: str
) -> tuple[list[float], str]:
    """Each window's mean loss, and the inference precision that was compiled."""
    progress = Progress(title, len(windows))
    compiled = make_core(library).compile_model(ir.xml, "CPU", config)
    request = compiled.create_infer_request()
    losses = []
    for window in windows:
        request.reset_state()
        logits = request.infer(prompt_inputs(ir.inputs, window[None]), share_outputs=True)["logits"][0]
        if len(logits) != len(window):
            raise OvbenchError(
                "This graph gives only the last token's logits. Score the variant that it came from."
            )
        losses.append(mean_loss(logits[:-1], window[1:]))
        progress.advance()
    return losses, compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()


def mean_loss(logits: np.ndarray, next_tokens: np.ndarray) -> float:
    total = 0.0
    for start in range(0, len(logits), _ROWS_AT_ONCE):
        rows = logits[start : start + _ROWS_AT_ONCE].astype(np.float32)
        rows -= rows.max(axis=1, keepdims=True)
        chosen = rows[np.arange(len(rows)), next_tokens[start : start + _ROWS_AT_ONCE]]
        total += float((np.log(np.exp(rows).sum(axis=1, dtype=np.float64)) - chosen).sum())
    return total / len(logits)
