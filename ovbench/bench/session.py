"""The work of `run` and `eval`: check everything, build what is missing, measure, save."""

import contextlib
from collections.abc import Sequence

from ovbench.bench.cases import inference_precision, read_plugin_config, require_within_limit, workloads
from ovbench.bench.engines.extra_args import split_flags
from ovbench.bench.engines.runner import Runner
from ovbench.bench.runners import hybrid_runners, torch_runners, variant_runners
from ovbench.bench.scheduler import run_rounds
from ovbench.bench.shapes import parse_template
from ovbench.compress.targets import Target, resolve_target
from ovbench.compress.variants import BuildOptions
from ovbench.console import say, warn
from ovbench.errors import InputError, OvbenchError, require_choice
from ovbench.evaluate.scoring import Evaluation
from ovbench.options import EvalOptions, RunOptions, as_overrides
from ovbench.results.disturbances import disturbances
from ovbench.results.store import Record, RunFolder
from ovbench.runtime.inputs import Pass
from ovbench.runtime.variant import Variant
from ovbench.sources.shaping import split_shaping


def run_session(references: Sequence[str], options: RunOptions) -> list[Record]:
    _check_options(options)
    targets = _resolve(references, options)
    _check_targets(targets, options)
    is_scored = options.scores_text or options.tasks
    evaluation = _start_evaluation(targets, options, inference_precision(options)) if is_scored else None
    folder = _run_folder(options)
    variants = _open_variants(targets, options) if options.openvino_engines else []
    runners = _runners(targets, variants, folder, options)
    if evaluation:
        _enter(evaluation, targets, variants, options)
    for runner in runners:
        runner.record.result.baseline = options.baseline
    run_rounds(runners, options)
    records = [runner.record for runner in runners]
    for disturbance in dict.fromkeys(found for record in records for found in disturbances(record.result)):
        warn(disturbance)
    records += evaluation.run(folder) if evaluation else []
    say(f"Results and scripts are in {folder.path}.")
    return records


def eval_session(references: Sequence[str], options: EvalOptions) -> list[Record]:
    targets = _resolve(references, options)
    if hybrid := next((name for target in targets for name in target.hybrids), None):
        raise InputError(f"{hybrid} is a hybrid, which only `run` can time. Score its two variants.")
    evaluation = _start_evaluation(targets, options, "f32")
    folder = _run_folder(options)
    _enter(evaluation, targets, _open_variants(targets, options) if options.openvino_engines else [], options)
    records = evaluation.run(folder)
    say(f"Results are in {folder.path}.")
    return records


def buildable_recipes(reference: str, options: RunOptions) -> list[str]:
    """Builds the recipes that the target lacks, and leaves out those that do not suit it."""
    (target,) = _resolve([reference], options)
    _check_targets([target], options)
    _start_evaluation([target], options, "f32")
    built = []
    for recipe in map(str, options.recipe):
        alone = options.model_copy(update={"recipe": (recipe,)})
        try:
            _open_variants(_resolve([reference], alone), alone)
            built.append(recipe)
        except OvbenchError as error:
            if not built:
                raise
            warn(f"{recipe} is left out. {error}")
    return built


def _check_options(options: RunOptions) -> None:
    owners: dict[str, dict[str, object]] = {
        "torch": {
            "--device cuda": "cuda" in options.device,
            "--dtype": options.dtype,
            "--attention": options.attention,
            "--torch-mode": options.torch_mode,
        },
        "benchmark_app": {
            "--data-shape": options.data_shape,
            "What follows `--`": options.benchmark_app_args,
        },
    }
    for engine, flags in owners.items():
        for flag, given in flags.items():
            if given and engine not in options.engine:
                raise InputError(f"{flag} is for --engine {engine}. Add that engine, or leave it out.")
    if not options.scores_text and (options.data or options.window or options.windows):
        raise InputError("--data, --window and --windows describe the scoring. Add --eval.")
    if options.data_shape:
        if "step" not in options.workload:
            raise InputError("--data-shape describes one pass, so it applies to --workload step only.")
        parse_template(options.data_shape, Pass(1, 1, 1))
    if options.load_config:
        read_plugin_config(options.load_config)
    split_flags(options.benchmark_app_args)


def _check_targets(targets: Sequence[Target], options: RunOptions) -> None:
    for target in targets:
        configs = target.configs() if options.openvino_engines else []
        if "torch" in options.engine:
            with contextlib.suppress(InputError):  # That becomes a skipped row.
                configs.append(target.source().config)
        for config in configs:
            for work in workloads(options):
                if not (options.data_shape and work["workload"] == "step"):
                    require_within_limit(config, target.model, work["context"], work["new_tokens"])
    if options.baseline and options.openvino_engines:
        require_choice("baseline", options.baseline, {name for target in targets for name in target.names})


def _resolve(references: Sequence[str], options: EvalOptions) -> list[Target]:
    if not references:
        raise InputError(
            "Give a TARGET: a variant, a model folder or a source. `ovbench list` shows what is here."
        )
    shaping, _ = split_shaping(as_overrides(options.set), options.synthetic, options.revision)
    recipes = [str(recipe) for recipe in options.recipe]
    return [resolve_target(reference, recipes, options.out, shaping) for reference in references]


def _enter(
    evaluation: Evaluation, targets: Sequence[Target], variants: Sequence[Variant], options: EvalOptions
) -> None:
    for variant in variants:
        evaluation.add_variant(variant)
    for target in {target.model: target for target in targets}.values() if "torch" in options.engine else ():
        evaluation.add_checkpoint(target.model, target.source())


def _start_evaluation(targets: Sequence[Target], options: EvalOptions, precision: str) -> Evaluation:
    if "cuda" in options.device and "torch" not in options.engine:
        raise InputError("--device cuda is for --engine torch. Add that engine, or leave it out.")
    for target in targets:
        if target.is_synthetic():
            raise InputError(
                f"{target.reference} has synthetic weights, whose quality means nothing. Score a real "
                "checkpoint instead."
            )
    return Evaluation(options, precision)


def _run_folder(options: EvalOptions) -> RunFolder:
    options.results.mkdir(parents=True, exist_ok=True)
    return RunFolder(options.results)


def _open_variants(targets: Sequence[Target], options: EvalOptions) -> list[Variant]:
    building = BuildOptions(options.calibration, trust_remote_code=options.trust_remote_code)
    _, overrides = split_shaping(as_overrides(options.set), options.synthetic, options.revision)
    for target in targets:
        target.build_missing(overrides, building)
    folders = {folder.resolve(): folder for target in targets for folder in target.folders}
    return [Variant.open(folder) for folder in folders.values()]


def _runners(
    targets: Sequence[Target], variants: Sequence[Variant], folder: RunFolder, options: RunOptions
) -> list[Runner]:
    runners = [runner for variant in variants for runner in variant_runners(variant, folder, options)]
    for target in targets if options.openvino_engines else ():
        for name, (prefiller, decoder) in target.hybrids.items():
            runners += hybrid_runners(name, Variant.open(prefiller), Variant.open(decoder), folder, options)
    for target in {target.model: target for target in targets}.values() if "torch" in options.engine else ():
        runners += torch_runners(target, folder, options)
    return runners
