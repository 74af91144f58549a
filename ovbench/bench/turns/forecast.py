"""How long a round will take, before anything is loaded. It is good to a factor of two or so."""

from collections.abc import Sequence

from ovbench.bench.trial import Trial
from ovbench.bench.turns.table import Share
from ovbench.models.sizes import Sizes
from ovbench.results.schema import Phase

_START_SECONDS = 2.5
_LOADED_BYTES_A_SECOND = 4e8
_READ_BYTES_A_THREAD_SECOND, _MOST_READ_BYTES_A_SECOND = 8e9, 2e11
_PRODUCTS_A_THREAD_SECOND = 6e10


def expected_seconds(trials: Sequence[Trial], phase: Phase, share: Share) -> float:
    loading = sum(_START_SECONDS + _weight_bytes(trial) / _LOADED_BYTES_A_SECOND for trial in trials)
    cycle = sum(_pass_seconds(trial, phase) for trial in trials)
    cycles = max(share.least_cycles, (trials[0].result.case.new_tokens or 0) * (phase == "decode"))
    wished = min(share.wished_cycles * cycle, share.wish_seconds)
    return loading + cycle + max(cycles * cycle, wished, share.seconds * len(trials))


def _weights(trial: Trial) -> int:
    sizes = Sizes.of(trial.setup.job.candidate.config)
    return sizes.block_weights if sizes else trial.result.subject.weight_bytes or 0


def _weight_bytes(trial: Trial) -> float:
    subject = trial.result.subject
    return subject.weight_bytes or _weights(trial) * (subject.weight_bits or 16) / 8


def _pass_seconds(trial: Trial, phase: Phase) -> float:
    threads, sizes = trial.result.case.threads or 1, Sizes.of(trial.setup.job.candidate.config)
    share = sizes.active_weights / sizes.block_weights if sizes else 1
    reading = (
        share * _weight_bytes(trial) / min(threads * _READ_BYTES_A_THREAD_SECOND, _MOST_READ_BYTES_A_SECOND)
    )
    computing = (
        share * _weights(trial) * trial.setup.tokens_a_pass(phase) / threads / _PRODUCTS_A_THREAD_SECOND
    )
    return max(reading, computing) / (1 if trial.result.case.device == "cpu" else 100)
