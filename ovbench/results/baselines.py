"""Which result a speed-up is against."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from ovbench.results.schema import LLAMA_CPP, Case, Kind, Result

HOST_ENGINES = ("genai", "benchmark_app", "openvino")  # llama.cpp shares their baseline, unless one is named.
CACHE_BITS = {"f32": 32, "f16": 16, "bf16": 16, "u8": 8, "q8_0": 8, "u4": 4, "q4_0": 4}


def same_work(case: Case) -> Hashable:
    """What two engines must share to be compared. Their `step` is not the same work, so it is None there."""
    if case.kind in (None, Kind.STEP):
        return None
    work = (case.workload, case.batch, case.context, case.new_tokens, case.work)
    return (case.model, *work, case.device, case.threads, case.sockets, CACHE_BITS.get(str(case.kv_dtype)))


class Baselines:
    """Chooses among all of a run's variants, so that a failed baseline is not quietly replaced."""

    def __init__(self, results: Sequence[Result], named: str | None) -> None:
        self._named = named
        self._pools: dict[Hashable, list[Result]] = defaultdict(list)  # By model, engine and run.
        self._undrafted = {(result.run, result.case): result for result in results if result.status == "ok"}
        self._newest: dict[Hashable, Result] = {}  # A run of None stands for any.
        self._kernels: dict[Hashable, dict[str, set[str]]] = defaultdict(dict)  # By model, run and variant.
        for result in (result for result in results if result.case.workload):
            case = result.case
            self._kernels[case.model, result.run].setdefault(case.variant, set()).add(case.kernel)
        for result in sorted(results, key=lambda result: result.created, reverse=True):
            case = result.case
            for run in (result.run, None):
                if (
                    result.status == "ok"
                    and case.kernel == (self._baseline_kernel(result) if run else "stock")
                    and result.rounds
                    and not case.runtime.draft
                ):
                    self._newest.setdefault((_within_engine(result), case.variant, run), result)
                    # Of several engines with that variant, the one that was asked for first.
                    key = (_across_engines(result), case.variant, run)
                    if key not in self._newest or self._newest[key].run == result.run:
                        self._newest[key] = result
                # A case that a sweep never started says nothing of its weights.
                if case.workload and (result.subject.fingerprint or not result.labels):
                    self._pools[case.model, case.engine, run].append(result)
        self._variants = {key: {other.case.variant for other in pool} for key, pool in self._pools.items()}
        self._least_compressed = {key: min(pool, key=Result.compression) for key, pool in self._pools.items()}

    def find(self, result: Result) -> Result | None:
        """A run of one variant is held against other runs."""
        case = result.case
        name = self._named or result.baseline or next(self._usual_names(result), case.variant)
        if (name, self._baseline_kernel(result), None) == (case.variant, case.kernel, case.runtime.draft):
            return result
        for run in (result.run, None):
            if found := self._newest.get((_within_engine(result), name, run)):
                return found
            is_own = name in self._variants.get((case.model, case.engine, run), ())
            if (
                not is_own
                and same_work(case)
                and (found := self._newest.get((_across_engines(result), name, run)))
            ):
                return found
        return self.without_draft(result)

    def without_draft(self, result: Result) -> Result | None:
        return (
            self._undrafted.get((result.run, result.case.without_draft()))
            if result.case.runtime.draft
            else None
        )

    def _baseline_kernel(self, result: Result) -> str:
        """OpenVINO's, unless a run of several variants tried this one only on ours."""
        tried = self._kernels[result.case.model, result.run]
        kernels = tried.get(result.case.variant, {"stock"})
        return "stock" if "stock" in kernels or len(tried) == 1 else min(kernels)

    def _usual_names(self, result: Result) -> Iterator[str]:
        case = result.case
        for engine in HOST_ENGINES if case.engine == LLAMA_CPP and same_work(case) else ():
            if host := self._least_compressed.get((case.model, engine, result.run)):
                yield host.case.variant
        for key in ((case.model, case.engine, run) for run in (result.run, None)):
            if len(self._variants.get(key, ())) > 1:
                yield self._least_compressed[key].case.variant


def _within_engine(result: Result) -> Hashable:
    case = result.case.without_variant()
    if case.engine == LLAMA_CPP and "flash_attention_speedups" in result.executed.properties:
        case = case.updated(attention=None)  # Each has the faster one.
    return (case, result.subject.synthetic, result.machine.model_dump_json())


def _across_engines(result: Result) -> Hashable:
    return (same_work(result.case), result.subject.synthetic, result.machine.model_dump_json())
