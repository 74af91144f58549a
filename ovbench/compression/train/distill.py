"""End-to-end distillation of a pruned model from the dense one, on logits and on every block's output
(Kurtic et al., arXiv 2310.06927). Both models are in memory whole."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ovbench.compression.recipe.schema import Calibration, Distill
from ovbench.compression.train.training import PROBE_WINDOWS, MaskedAdam, feature_loss, logit_loss, training
from ovbench.models.meta_model import MetaModel
from ovbench.models.products import rough_layers
from ovbench.system.console import format_seconds, say

_MOMENTUM = 0.9
_SECONDS_BETWEEN_CHECKPOINTS = 300
_SECONDS_BETWEEN_REPORTS = 60


def distill(
    student: MetaModel,
    teacher: MetaModel,
    tokens: np.ndarray,
    calibration: Calibration,
    settings: Distill,
    checkpoint: Path,
) -> tuple[dict[str, torch.Tensor], int]:
    """The trained matrices by layer, and the number of steps. It resumes from `checkpoint`."""

    def window(step: int) -> torch.Tensor:
        start = np.random.default_rng([calibration.seed, step]).integers(len(tokens) - calibration.length + 1)
        return torch.from_numpy(tokens[None, start : start + calibration.length]).to(student.device)

    def probe() -> None:
        for step in range(PROBE_WINDOWS):
            _forward(student, window(step))

    with student.filled(student.slots), teacher.filled(teacher.slots), rough_layers():
        with training(student.block_slots, probe, settings.learning_rate, _MOMENTUM) as optimizer:
            steps = _train(student, teacher, window, optimizer, settings, checkpoint)
        return {slot.name: slot.matrix.cpu() for slot in student.block_slots}, steps


def _train(
    student: MetaModel,
    teacher: MetaModel,
    window: Callable[[int], torch.Tensor],
    optimizer: MaskedAdam,
    settings: Distill,
    checkpoint: Path,
) -> int:
    step, spent = _restore(checkpoint, optimizer)
    if step:
        say(f"Distilling: resuming after step {step}.")
    started, saved, reported, losses = time.monotonic() - spent, spent, spent, []
    while (progress := _progress(settings, step, spent)) < 1:
        expected, dense_features = _forward(teacher, window(step))
        with torch.enable_grad():
            predicted, features = _forward(student, window(step))
            divergence = logit_loss(predicted, expected)
            mismatch = torch.stack(list(map(feature_loss, features, dense_features))).mean()
            optimizer.step(divergence + settings.feature_weight * mismatch, progress)
        step, spent = step + 1, time.monotonic() - started
        losses.append(divergence.item())
        if spent - reported > _SECONDS_BETWEEN_REPORTS:
            left = format_seconds(max(0, spent / _progress(settings, step, spent) - spent))
            say(f"Distilling: step {step}, KL divergence {np.mean(losses):.3f}, about {left} left")
            reported, losses = spent, []
        if spent - saved > _SECONDS_BETWEEN_CHECKPOINTS:
            _save(checkpoint, optimizer, step, spent)
            saved = spent
    _save(checkpoint, optimizer, step, spent)
    return step


def _progress(settings: Distill, step: int, spent: float) -> float:
    return max(spent / (60 * settings.minutes), step / (settings.steps or np.inf))


def _forward(model: MetaModel, window: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The logits, and each block's output."""
    features: list[torch.Tensor] = []

    def keep(_module: object, _inputs: object, output: torch.Tensor | tuple[torch.Tensor, ...]) -> None:
        features.append(output[0] if isinstance(output, tuple) else output)

    with contextlib.ExitStack() as hooks:
        for block in model.blocks:
            hooks.enter_context(block.module.register_forward_hook(keep))
        return model.module(window, use_cache=False).logits, features


def _save(path: Path, optimizer: MaskedAdam, step: int, spent: float) -> None:
    tensors = {
        f"{index} {name}": value.detach()
        for index, weight in enumerate(optimizer.weights)
        for name, value in {"weight": weight, **optimizer.adam.state[weight]}.items()
    }
    save_file(tensors, path.with_suffix(".tmp"), {"step": str(step), "seconds": str(spent)})
    path.with_suffix(".tmp").replace(path)


def _restore(path: Path, optimizer: MaskedAdam) -> tuple[int, float]:
    if not path.exists():
        return 0, 0.0
    with safe_open(path, "pt") as saved:
        keys = saved.keys()
        for key in keys:
            index, name = key.split()
            weight = optimizer.weights[int(index)]
            if name == "weight":
                weight.copy_(saved.get_tensor(key))
            else:
                optimizer.adam.state[weight][name] = saved.get_tensor(key).to(weight.device, copy=True)
        return int(saved.metadata()["step"]), float(saved.metadata()["seconds"])
