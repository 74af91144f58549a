"""Reasons to doubt a timing, each with its remedy."""

import statistics
from collections.abc import Collection

from ovbench.results.schema import Result
from ovbench.system.machine import Machine

_BUSY = 0.1
_STEAL = 0.03
_DRIFT = 0.25
_IN_LLAMA_CPP = {"avx512f": "AVX512", "asimd": "NEON", "asimddp": "DOTPROD", "i8mm": "MATMUL_INT8"} | {
    flag: flag.upper()
    for flag in ("avx2", "fma", "f16c", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8")
}


def unused_instructions(built_with: Collection[str], machine: Machine) -> list[str]:
    """Those that this CPU has and llama.cpp could use, but was built without."""
    usable = (_IN_LLAMA_CPP[flag] for flag in machine.isa if flag in _IN_LLAMA_CPP)
    # AVX-512's own VNNI serves llama.cpp's 256-bit kernels too.
    covered = {*built_with, *["AVX_VNNI"] * ("AVX512_VNNI" in built_with)}
    return [name for name in usable if name not in covered]


def disturbances(result: Result) -> list[str]:
    seen = [measured.conditions for measured in result.rounds if measured.conditions]
    machine, threads, found = result.machine, result.case.threads or 0, []
    if any(conditions.other_load > _BUSY for conditions in seen):
        found.append(f"The machine was busy: other programs used over {_BUSY:.0%} of its CPUs. Stop them.")
    if any(conditions.steal > _STEAL for conditions in seen):
        found.append(f"CPU steal: the hypervisor took over {_STEAL:.0%} of the time. Use dedicated cores.")
    allowed = min(machine.usable_cpus, machine.cpu_quota or machine.usable_cpus)
    if result.rounds and threads > allowed:
        found.append(
            f"{threads} threads ran within a quota of {allowed:g} CPUs, and were throttled. "
            f"Use --threads {max(1, int(allowed))}, or raise the quota."
        )
    built_with = result.executed.engine_isa
    if built_with is not None and (unused := unused_instructions(built_with, machine)):
        found.append(
            f"llama.cpp was built without {', '.join(unused)}, which this CPU has, so it is handicapped. "
            "`ovbench doctor` says how to get a native build."
        )
    for phase in result.phases:
        medians = result.round_latencies(phase)
        # The spread of the quartiles, where there are enough rounds: more rounds must not raise the alarm.
        low, *_, high = statistics.quantiles(medians) if len(medians) > 4 else sorted(medians * 2)
        if high > (1 + _DRIFT) * low:
            found.append(
                f"Drift: its rounds differ by over {_DRIFT:.0%}, so trust speed-ups more than latencies. "
                "Add --precision 5%, or use a quieter machine."
            )
            break
    return found
