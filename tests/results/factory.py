import math
from pathlib import Path

from ovbench.reporting.formats import renderer
from ovbench.results.fields import Row
from ovbench.results.rows import make_rows
from ovbench.results.schema import Case, Quality, Result, Round, Samples, Subject
from ovbench.results.store import Record
from ovbench.system.machine import Machine

MACHINE = Machine(
    cpu="Test CPU",
    architecture="x86_64",
    system="Linux",
    isa=["avx2"],
    physical_cores=2,
    logical_cpus=2,
    usable_cpus=2,
    numa_nodes=1,
    memory_bytes=10**9,
    versions={},
)


def rows_of(records, baseline=None):
    return [row.flat() for row in make_rows(records, baseline)]


def rendered(name, rows, **options):
    """Of rows as the API gives them."""
    return renderer(name, **options)([Row(**row) for row in rows])


def record(variant, *, run="1", status="ok", machine=MACHINE, rounds=(), quality=None, **case):
    subject = Subject(
        path=variant, fingerprint=variant, weight_bits=32 if variant == "fp32" else 8, weight_bytes=10**6
    )
    result = Result(
        run=run,
        created=run,
        case=Case(model="m", variant=variant, engine="benchmark_app").updated(**case),
        subject=subject,
        machine=machine,
        status=status,
        rounds=list(rounds),
        quality=quality,
    )
    return Record(Path(f"{variant}.json"), result)


def timed(variant, latencies, context=512, **keys):
    rounds = [
        Round(phases={"step": Samples(latencies_ms=[ms], passes=1, tokens_per_s=1000 / ms)})
        for ms in latencies
    ]
    return record(variant, rounds=rounds, workload="step", context=context, batch=1, **keys)


def scored(variant, perplexity, text, run, limit=None):
    quality = Quality(
        perplexity=perplexity,
        window_losses=[math.log(perplexity)] * 2,
        text=text,
        text_sha256=text,
        window=8,
        allowed_increase=limit,
    )
    return record(variant, run=run, quality=quality)


def generated(variant, latencies, context=512, **keys):
    rounds = [
        Round(
            phases={
                "prefill": Samples(latencies_ms=[20 * ms], passes=1, tokens_per_s=50 * context / ms),
                "decode": Samples(latencies_ms=[ms] * 3, passes=3, tokens_per_s=1000 / ms),
            }
        )
        for ms in latencies
    ]
    return record(variant, rounds=rounds, workload="generate", context=context, new_tokens=4, batch=1, **keys)
