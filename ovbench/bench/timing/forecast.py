"""How long things will take, before anything is loaded. It is good to a factor of two or so."""

from ovbench.bench.timing.trial import Trial
from ovbench.engines.sessions import Call
from ovbench.models.sizes import Sizes
from ovbench.system.machine import usable_cpus
from ovbench.system.pace import bytes_a_second, seconds_for

_START_STEPS, _STEPS_A_LOADED_BYTE = 2e7, 0.015
_CACHED_BYTES = 1e7


def loading_seconds(trial: Trial) -> float:
    """With the prompt that warms it."""
    warming = pass_seconds(trial, Call.PROMPT) if trial.result.case.new_tokens else 0
    return start_seconds(_weight_bytes(trial)) + warming


def start_seconds(weight_bytes: float) -> float:
    """Of a process that loads so many weights."""
    return seconds_for(steps=_START_STEPS + _STEPS_A_LOADED_BYTE * weight_bytes)


def _weights(trial: Trial) -> int:
    sizes = Sizes.of(trial.setup.job.artifact.config)
    return sizes.block_weights if sizes else trial.result.subject.weight_bytes or 0


def _weight_bytes(trial: Trial) -> float:
    subject = trial.result.subject
    return subject.weight_bytes or _weights(trial) * (subject.weight_bits or 16) / 8


def pass_seconds(trial: Trial, call: Call) -> float:
    threads, sizes = trial.result.case.threads or 1, Sizes.of(trial.setup.job.artifact.config)
    share = sizes.active_weights / sizes.block_weights if sizes else 1
    reading = _weight_bytes(trial) / bytes_a_second() if _weight_bytes(trial) > _CACHED_BYTES else 0
    computing = seconds_for(products=_weights(trial) * trial.setup.tokens_a_pass(call))
    on_cpus = share * max(reading, computing * max(1, usable_cpus() / threads))
    return on_cpus / (1 if trial.result.case.device == "cpu" else 100)
