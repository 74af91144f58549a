"""llama.cpp's importance matrix: the mean square of each input of each linear layer, on calibration text."""

import functools

import numpy as np
import torch

from ovbench.compression.recipe.schema import Calibration
from ovbench.compression.to_gguf.types import IMATRIX_LENGTH, IMATRIX_WINDOWS
from ovbench.compression.windows import sample_windows
from ovbench.models.activations import Activations
from ovbench.models.config import context_limit
from ovbench.models.meta_model import MetaModel
from ovbench.models.slots import sum_over_inputs
from ovbench.system.console import Progress
from ovbench.text.corpus import Text, tokenize
from ovbench.text.tokenizer import load_tokenizer


@torch.no_grad()
def importance_matrix(model: MetaModel, text: Text, trust_remote_code: bool) -> dict[str, np.ndarray]:
    """By the layers' names. The head has none, as in llama-imatrix."""
    tokenizer = load_tokenizer(model.source.checkpoint, trust_remote_code)
    tokens = tokenize(text, tokenizer, model.embedding.outputs)
    length = min(IMATRIX_LENGTH, context_limit(model.source.config) or IMATRIX_LENGTH, len(tokens))
    budget = Calibration(samples=min(IMATRIX_WINDOWS, len(tokens) // length), length=length)
    windows = sample_windows(tokens, budget, text, tokenizer)
    title = f"Importance matrix: {len(windows)} x {windows.shape[1]} tokens"
    progress, activations = Progress(title, len(model.blocks)), Activations(model, windows, in_batches=True)
    means: dict[str, np.ndarray] = {}
    for block in model.blocks:
        with model.filled(block.slots):
            advance = functools.partial(activations.advance, block)
            sums = sum_over_inputs(block.slots, lambda x: x.square().sum(0), advance)
        means |= {slot.name: (total / windows.numel()).numpy() for slot, total in sums.items()}
        progress.advance()
    return means
