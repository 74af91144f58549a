"""Which cases are compared with each other, and so are timed together."""

import itertools
from collections.abc import Hashable, Iterable, Sequence

from ovbench.bench.timing.trial import Group, Trial
from ovbench.results.baselines import HOST_ENGINES, same_work
from ovbench.results.schema import LLAMA_CPP, Case


def work_of(case: Case) -> Hashable:
    """Equal for the cases that take turns. A GPU's stay apart, as it slows down when it idles."""
    work = (
        case.model,
        case.workload,
        case.batch,
        case.context,
        case.new_tokens,
        case.threads,
        case.sockets,
        case.work,
    )
    return work if case.device != "cuda" else (*work, case.engine, case.inference_precision, case.runtime)


def compared_groups(trials: Iterable[Trial], *, as_one: bool = False) -> list[Group]:
    """Each has its baseline first. An engine whose baseline another engine runs joins that one's group."""
    by_engine: dict[Hashable, Group] = {}
    for trial in trials:
        by_engine.setdefault(trial.comparison, []).append(trial)
    groups = [sorted(group, key=_rank) for group in by_engine.values()]
    for guest, host in [(group, _host_of(group, groups)) for group in groups]:
        if host:
            host += guest
            groups.remove(guest)
    return [list(itertools.chain(*groups))] if as_one else groups


def _host_of(guest: Group, groups: Sequence[Group]) -> Group | None:
    case, named = guest[0].result.case, guest[0].result.baseline
    if not same_work(case) or case.variant == named:
        return None
    for group in groups:
        theirs = group[0].result.case
        is_host = (
            theirs.variant == named if named else case.engine == LLAMA_CPP and theirs.engine in HOST_ENGINES
        )
        if is_host and same_work(theirs) == same_work(case):
            return group
    return None


def _rank(trial: Trial) -> tuple[object, ...]:
    result = trial.result
    return (
        bool(result.case.runtime.draft),
        result.case.kernel != "stock",
        result.case.variant != result.baseline,
        result.compression(),
    )
