"""The work of `run` and `eval`: check everything, build what is missing, measure, save."""

from collections.abc import Sequence

from ovbench.bench.cases import (
    inference_precision,
    openvino_cases,
    read_plugin_config,
    require_within_limit,
    torch_cases,
    workloads,
)
from ovbench.bench.engines.benchmark_app import BenchmarkAppRunner
from ovbench.bench.engines.extra_args import split_flags
from ovbench.bench.engines.pytorch import TorchRunner
from ovbench.bench.engines.runner import Runner
from ovbench.bench.scheduler import run_rounds
from ovbench.bench.shapes import parse_template, step_group
from ovbench.compress.targets import Target, resolve_target
from ovbench.compress.variants import BuildOptions
from ovbench.console import say
from ovbench.errors import InputError, require_choice
from ovbench.evaluate.scoring import prepare_scoring, score_all
from ovbench.options import EvalOptions, RunOptions, as_overrides
from ovbench.results.schema import Case, Subject
from ovbench.results.store import Record, RunFolder
from ovbench.runtime.inputs import Pass
from ovbench.runtime.variant import Variant
from ovbench.sources.shaping import split_shaping
from ovbench.sources.source import Source
from ovbench.sources.text import Text, load_text


def run_session(references: Sequence[str], options: RunOptions) -> list[Record]:
    _check_options(options)
    targets = _resolve(references, options)
    uses_openvino = "benchmark_app" in options.engine
    references_by_model = (
        {target.model: _checkpoint(target) for target in targets} if "torch" in options.engine else {}
    )
    configs = [(target.model, config) for target in targets if uses_openvino for config in target.configs()]
    configs += [
        (model, source.config) for model, source in references_by_model.items() if isinstance(source, Source)
    ]
    for model, config in configs:
        for work in workloads(options):
            if not (options.data_shape and uses_openvino and work["workload"] == "step"):
                require_within_limit(config, model, work["context"], work["new_tokens"])
    if options.baseline:
        require_choice(
            "baseline",
            options.baseline,
            {path.absolute().name for target in targets for path in target.folders},
        )
    text = _scoring_text(targets, options) if options.eval else None
    folder = _run_folder(options)

    variants = _open_variants(targets, options) if uses_openvino or options.eval else []
    runners = [
        runner
        for variant in variants
        if uses_openvino
        for runner in _openvino_runners(variant, folder, options)
    ]
    for model, source in references_by_model.items():
        runners += _torch_runners(model, source, folder, options)
    scorings = (
        prepare_scoring(variants, text, options.window, options.windows, options.trust_remote_code)
        if text
        else []
    )
    for runner in runners:
        runner.record.result.baseline = options.baseline
    run_rounds(runners, options.rounds)
    records = [runner.record for runner in runners]
    records += score_all(scorings, folder, options, inference_precision(options))
    say(f"Results and scripts are in {folder.path}.")
    return records


def eval_session(references: Sequence[str], options: EvalOptions) -> list[Record]:
    targets = _resolve(references, options)
    text = _scoring_text(targets, options)
    folder = _run_folder(options)
    scorings = prepare_scoring(
        _open_variants(targets, options), text, options.window, options.windows, options.trust_remote_code
    )
    records = score_all(scorings, folder, options)
    say(f"Results are in {folder.path}.")
    return records


def _check_options(options: RunOptions) -> None:
    if "cuda" in options.device and "torch" not in options.engine:
        raise InputError("benchmark_app runs on the CPU. Add --engine torch for --device cuda.")
    if not options.eval and (options.data or options.window or options.windows):
        raise InputError("--data, --window and --windows describe the scoring. Add --eval.")
    if options.data_shape:
        if "step" not in options.workload:
            raise InputError("--data-shape describes one pass, so it applies to --workload step only.")
        parse_template(options.data_shape, Pass(1, 1, 1))
    if options.load_config:
        read_plugin_config(options.load_config)
    split_flags(options.benchmark_app_args)


def _resolve(references: Sequence[str], options: EvalOptions) -> list[Target]:
    if not references:
        raise InputError(
            "Give a TARGET: a variant, a model folder or a source. `ovbench list` shows what is here."
        )
    shaping, _ = split_shaping(as_overrides(options.set), options.synthetic)
    return [
        resolve_target(reference, [str(recipe) for recipe in options.recipe], options.out, shaping)
        for reference in references
    ]


def _scoring_text(targets: Sequence[Target], options: EvalOptions) -> Text:
    for target in targets:
        if target.is_synthetic():
            raise InputError(
                f"{target.reference} has synthetic weights, whose quality means nothing. Score a real "
                "checkpoint instead."
            )
    return load_text(options.data, "scoring")


def _run_folder(options: EvalOptions) -> RunFolder:
    options.results.mkdir(parents=True, exist_ok=True)
    return RunFolder(options.results)


def _open_variants(targets: Sequence[Target], options: EvalOptions) -> list[Variant]:
    building = BuildOptions(options.calibration, trust_remote_code=options.trust_remote_code)
    _, overrides = split_shaping(as_overrides(options.set), options.synthetic)
    for target in targets:
        target.build_missing(overrides, building)
    folders = {folder.resolve(): folder for target in targets for folder in target.folders}
    return [Variant.open(folder) for folder in folders.values()]


def _checkpoint(target: Target) -> Source | str:
    """The uncompressed model, or why there is none."""
    try:
        return target.source()
    except InputError as error:
        return str(error)


def _openvino_runners(variant: Variant, folder: RunFolder, options: RunOptions) -> list[Runner]:
    runners: list[Runner] = []
    for case in openvino_cases(variant, options):
        if case.data_shape and case.batch and case.context and not variant.ir.stateful:
            forward = step_group(variant.ir, case.batch, case.context, case.data_shape).forward
            case = case.model_copy(update={"batch": forward.batch, "context": forward.past + forward.tokens})
            require_within_limit(variant.config, variant.model, forward.past + forward.tokens, None)
        record = folder.new_record(case, variant.subject(), _name_parts("benchmarkapp", case))
        runners.append(BenchmarkAppRunner(record, variant, options))
    return runners


def _torch_runners(model: str, source: Source | str, folder: RunFolder, options: RunOptions) -> list[Runner]:
    path, fingerprint = (source.reference, source.content_hash()) if isinstance(source, Source) else ("", "")
    records = [
        folder.new_record(
            case, Subject(path=path, fingerprint=fingerprint), (*_name_parts("torch", case), case.device)
        )
        for case in torch_cases(model, options)
    ]
    return [TorchRunner(record, source, options.seconds, options.trust_remote_code) for record in records]


def _name_parts(engine: str, case: Case) -> list[str]:
    counts = {
        "c": case.context,
        "n": case.new_tokens,
        "b": case.batch,
        "t": case.threads,
        "s": case.streams,
        "kv": case.kv_dtype,
    }
    return [
        engine,
        case.variant,
        str(case.workload),
        *([case.kernel] if case.kernel != "stock" else []),
        *(f"{letter}{value}" for letter, value in counts.items() if value),
    ]
