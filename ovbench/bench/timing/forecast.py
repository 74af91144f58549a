"""How long things will take, before anything is loaded. It is good to a factor of two or so."""

from ovbench.bench.timing.trial import Trial
from ovbench.engines.sessions import Call
from ovbench.models.sizes import Sizes

_START_SECONDS = 2.5
_LOADED_BYTES_A_SECOND = 4e8
_READ_BYTES_A_THREAD_SECOND, _MOST_READ_BYTES_A_SECOND = 8e9, 2e11
_PRODUCTS_A_THREAD_SECOND = 6e10


def loading_seconds(trial: Trial) -> float:
    """With the prompt that warms it."""
    warming = pass_seconds(trial, Call.PROMPT) if trial.result.case.new_tokens else 0
    return _START_SECONDS + _weight_bytes(trial) / _LOADED_BYTES_A_SECOND + warming


def _weights(trial: Trial) -> int:
    sizes = Sizes.of(trial.setup.job.artifact.config)
    return sizes.block_weights if sizes else trial.result.subject.weight_bytes or 0


def _weight_bytes(trial: Trial) -> float:
    subject = trial.result.subject
    return subject.weight_bytes or _weights(trial) * (subject.weight_bits or 16) / 8


def pass_seconds(trial: Trial, call: Call) -> float:
    threads, sizes = trial.result.case.threads or 1, Sizes.of(trial.setup.job.artifact.config)
    share = sizes.active_weights / sizes.block_weights if sizes else 1
    reading = (
        share * _weight_bytes(trial) / min(threads * _READ_BYTES_A_THREAD_SECOND, _MOST_READ_BYTES_A_SECOND)
    )
    computing = (
        share * _weights(trial) * trial.setup.tokens_a_pass(call) / threads / _PRODUCTS_A_THREAD_SECOND
    )
    return max(reading, computing) / (1 if trial.result.case.device == "cpu" else 100)
