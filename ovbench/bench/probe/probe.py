"""Builds a probe by each recipe and times it by turns, on the engines that would run the model."""

import contextlib
import json
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from ovbench.artifacts.artifact import Artifact, Variants
from ovbench.artifacts.kernels.build import KernelUnavailable, kernel_library
from ovbench.bench.plan import plan_timings
from ovbench.bench.probe.scaling import Measured, Work, scaled
from ovbench.bench.probe.shape import probe_context, probe_source
from ovbench.bench.request import Request
from ovbench.bench.targets.ggufs import made_files, missing_types
from ovbench.bench.targets.orders import Order
from ovbench.bench.targets.target import Target
from ovbench.bench.timing.loaded import Loaded, Slice, running
from ovbench.bench.timing.trial import Trial
from ovbench.bench.workloads.generate import Generate
from ovbench.compression.recipe.loading import NamedRecipe, builtin_recipe
from ovbench.engines.sessions import Call
from ovbench.models.source import Source
from ovbench.results.fields import Keys, Row, known
from ovbench.results.schema import LLAMA_CPP
from ovbench.results.store import RunFolder
from ovbench.system.console import status
from ovbench.system.environment import environment_hash
from ovbench.system.errors import InputError
from ovbench.system.files import cache_folder, hash_json, read_json_object, write_atomically
from ovbench.system.machine import usable_cpus
from ovbench.system.plan_display import quietly
from ovbench.system.scratch import scratch_folder

_WITH_SCALES = 1.07  # Of 4-bit weights in groups of 64.
_PROMPTS = 2
_TOKEN_TURNS, _TOKENS_A_TURN = 8, 4  # After each prompt. The first of a turn finds the process asleep.


def probe(source: Source, recipes: Sequence[NamedRecipe], request: Request) -> tuple[list[Row], str]:
    """A planned row for each case of the request, which must be for `generate`. Also when that was measured.

    The rows are kept in the user's cache, so that a second decision leaves out the same candidates.
    """
    recipes = [_runs_like(named, source) for named in recipes]
    asked = [
        [(named.name, named.recipe.settings()) for named in recipes],
        [owner.settings.model_dump(mode="json") for pair in request.pairs for owner in pair],
        [request.building.gguf, request.measures.threads, request.measures.sockets],
    ]
    key = hash_json([source.config, source.float_activations, asked, environment_hash("cpu")])
    file = cache_folder() / "probes" / f"{key[:24]}.json"
    if not request.building.force:
        with contextlib.suppress(InputError, OSError):
            stored = read_json_object(file)
            return [Row(**keys) for keys in stored["rows"]], stored["created"]
    with scratch_folder() as scratch, quietly():
        rows, created = list(_measure(source, recipes, request, scratch)), datetime.now(UTC).isoformat()
    with contextlib.suppress(OSError):
        write_atomically(file, json.dumps({"created": created, "rows": rows}))
    return [Row(**keys) for keys in rows], created


def _runs_like(named: NamedRecipe, source: Source) -> NamedRecipe:
    """Synthetic weights have no integers to keep."""
    if not named.recipe.scheme.keeps_checkpoint:
        return named
    bits = source.declared_quantization().values.get("bits") or 8
    return replace(named, recipe=known(builtin_recipe("int4" if bits <= 4 else "int8")))


def _measure(source: Source, recipes: list[NamedRecipe], request: Request, scratch: Path) -> Iterator[Keys]:
    small, lengths = probe_source(source), request.workloads["generate"].settings
    (context,), (new_tokens,), (batch,) = lengths.context, lengths.new_tokens, lengths.batch
    shorter = {
        "context": (probe_context(small.config, source.config, context, batch),),
        "new_tokens": (min(new_tokens, 1 + _TOKEN_TURNS * _TOKENS_A_TURN),),
    }
    workload = Generate(lengths.model_copy(update=shorter))
    request = replace(
        request,
        pairs=[(engine, workload) for engine, _ in request.pairs],
        building=request.building.model_copy(update={"out": scratch, "calibration": None, "imatrix": None}),
    )
    with contextlib.ExitStack() as holding:
        artifacts, unbuilt = _build(small, recipes, request, holding)
        folder = RunFolder(scratch / "results")
        trials = [
            Trial(case, case.engine.subject(case.case, artifact), "", folder, request.workspace)
            for artifact in artifacts
            for case in plan_timings(artifact, request)
        ]
        measured = _time(trials, request, holding)
    yield from ({"variant": name, "reason": reason} for name, reason in unbuilt.items())
    for trial in trials:
        case, subject = trial.result.case, trial.result.subject
        full = Work(source.config, case.updated(context=context, new_tokens=new_tokens))
        keys = {key: case.flat()[key] for key in ("variant", "engine", "kernel", "threads", "kv_dtype")}
        keys |= {"inference_precision": case.inference_precision, "reason": trial.result.reason}
        keys |= {"weight_bits": subject.weight_bits, "sparsity": subject.sparsity}
        yield keys | (scaled(measured[trial], Work(small.config, case), full) if trial in measured else {})


def _build(
    small: Source, recipes: list[NamedRecipe], request: Request, holding: contextlib.ExitStack
) -> tuple[list[Artifact], dict[str, str]]:
    """Also why a recipe could not be built. Most of this takes one core, so its parts go side by side."""
    building, model_folder = request.building, request.building.out / small.name
    target = Target(small.reference, model_folder, [], known_source=small)
    with ThreadPoolExecutor() as pool:
        variants = pool.submit(Order(target, recipes).build_what_suits, building)
        files = pool.submit(Order(target, [], missing_types(target, building.gguf, building)).build, building)
        with contextlib.suppress(KernelUnavailable):
            kernel_library()
        unbuilt, _ = variants.result(), files.result()
    target.folders = [model_folder / named.name for named in recipes if named.name not in unbuilt]
    ours = [variants.with_our_kernel() for variants in target.variants(holding)]
    return [*ours, *made_files(target, building.gguf, building, holding)], unbuilt


def _time(trials: list[Trial], request: Request, holding: contextlib.ExitStack) -> dict[Trial, Measured]:
    status("loading")
    company = _load(trials, request, holding)
    status("timing")
    prompt, tokens = Slice("prefill", Call.PROMPT, 1), Slice("decode", Call.TOKEN, _TOKENS_A_TURN - 1, 1)
    for cycle, asked in enumerate([prompt, *[tokens] * _TOKEN_TURNS] * _PROMPTS):
        for loaded in running(company):
            with loaded.working():
                loaded.turns.append(loaded.run(cycle, asked))
                loaded.pause()
    for loaded in running(company):
        with loaded.working():
            loaded.take_last_report()

    def seconds(loaded: Loaded, asked: Slice) -> float:
        return statistics.median(turn.pass_ms for turn in loaded.turns if turn.asked == asked) / 1000

    return {
        loaded.trial: Measured(
            seconds(loaded, prompt),
            seconds(loaded, tokens),
            known(loaded.trial.result.subject.weight_bytes),
            1e6 * (loaded.report.get("peak_rss_mb") or 0),
            _expert_bytes(loaded.trial.setup.job.artifact),
        )
        for loaded in running(company)
    }


def _expert_bytes(artifact: Artifact) -> float:
    layers = artifact.parts[-1].audit.layers if isinstance(artifact, Variants) else []
    return sum(
        layer.weight_bytes * (_WITH_SCALES if layer.weight_bytes < layer.parameters else 1)
        for layer in layers
        if layer.experts > 1
    )


def _load(trials: list[Trial], request: Request, holding: contextlib.ExitStack) -> list[Loaded]:
    """llama.cpp prepares alone, as it times its two kinds of attention."""
    alone = [trial for trial in trials if trial.result.case.engine == LLAMA_CPP]
    with ThreadPoolExecutor(usable_cpus()) as pool:
        list(pool.map(lambda trial: trial.prepare(request.schedule), set(trials) - set(alone)))
    for trial in alone:
        trial.prepare(request.schedule)
    company = running(map(Loaded, trials))
    for loaded in company:
        holding.callback(loaded.close)
        with loaded.working():
            loaded.start()
    for loaded in running(company):
        with loaded.working():
            loaded.wait_until_ready(alone=False)
            loaded.pause()
    return company
