"""The windows of tokens that a build calibrates on."""

import contextlib
from typing import Any

import numpy as np
import torch

from ovbench.compression.recipe.schema import Calibration
from ovbench.models.meta_model import MetaModel
from ovbench.system.errors import InputError
from ovbench.text.chat_tokens import ChatFormat
from ovbench.text.conversations import Conversation
from ovbench.text.corpus import Text
from ovbench.text.messages import Turn
from ovbench.text.tokenizer import adds_bos

_WINDOW_TOKENS = 32
_CHAT_OPENINGS = 4  # One window in so many begins with the first token of a chat.


def sample_windows(tokens: np.ndarray, calibration: Calibration, text: Text, tokenizer: Any) -> torch.Tensor:
    """Windows that do not overlap, drawn from the whole text. They begin as the model's prompts will."""
    available = len(tokens) // calibration.length
    if available < (1 if text.conversations else calibration.samples):  # Users often have few chats.
        smaller = (
            f"calibration.samples={available}"
            if available
            else "calibration.length and calibration.samples lower"
        )
        raise InputError(
            f"Too little calibration text: {text.name} has {len(tokens):,} tokens, and the recipe takes "
            f"{calibration.samples} x {calibration.length}. Give more text, or --set {smaller}."
        )
    windows = tokens[: available * calibration.length].reshape(available, -1)
    windows = np.random.default_rng(calibration.seed).permutation(windows)[: calibration.samples]
    if adds_bos(tokenizer):
        windows[:, 0] = tokenizer.bos_token_id
    elif tokenizer.chat_template:
        with contextlib.suppress(InputError):
            windows[::_CHAT_OPENINGS, 0] = ChatFormat(tokenizer).tokens(Conversation((Turn("user", "a"),)))[0]
    return torch.from_numpy(windows)


def random_windows(model: MetaModel, limit: int | None) -> torch.Tensor:
    """Enough tokens to learn the size of each layer's input."""
    shape = (1, min(_WINDOW_TOKENS, limit or _WINDOW_TOKENS))
    return torch.randint(model.embedding.outputs, shape, generator=torch.Generator().manual_seed(0))
