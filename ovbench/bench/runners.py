"""Makes the runner and the result file of each case."""

from collections.abc import Iterator

from ovbench.bench.cases import FLOAT_VARIANTS, openvino_cases, require_within_limit, torch_cases
from ovbench.bench.engines.benchmark_app import BenchmarkAppRunner
from ovbench.bench.engines.openvino_engine import OpenVinoRunner
from ovbench.bench.engines.pytorch import TorchRunner
from ovbench.bench.engines.runner import Runner, SkippedRunner
from ovbench.bench.shapes import step_group
from ovbench.compress.targets import Target
from ovbench.errors import InputError
from ovbench.files import hash_json
from ovbench.options import RunOptions
from ovbench.results.schema import Case, Subject
from ovbench.results.store import Record, RunFolder
from ovbench.runtime.variant import Variant


def variant_runners(variant: Variant, folder: RunFolder, options: RunOptions) -> Iterator[Runner]:
    for case in openvino_cases(variant, options):
        if case.data_shape and case.batch and case.context and not variant.ir.stateful:
            forward = step_group(variant.ir, case.batch, case.context, case.data_shape).forward
            case = case.model_copy(update={"batch": forward.batch, "context": forward.past + forward.tokens})
            require_within_limit(variant.config, variant.model, forward.past + forward.tokens, None)
        engine = BenchmarkAppRunner if case.engine == "benchmark_app" else OpenVinoRunner
        yield engine(_new_record(folder, case, variant.subject()), variant, options)


def hybrid_runners(
    name: str, prefiller: Variant, decoder: Variant, folder: RunFolder, options: RunOptions
) -> Iterator[Runner]:
    fingerprint = hash_json([prefiller.fingerprint, decoder.fingerprint])
    for case in openvino_cases(decoder, options):
        subject = decoder.subject().model_copy(update={"fingerprint": fingerprint, "hybrid": True})
        record = _new_record(folder, case.model_copy(update={"variant": name}), subject)
        if (case.engine, case.workload) == ("openvino", "generate"):
            yield OpenVinoRunner(record, decoder, options, prefiller)
        else:
            reason = "A hybrid hands its cache over, which takes --engine openvino and --workload generate."
            yield SkippedRunner(record, reason)


def torch_runners(target: Target, folder: RunFolder, options: RunOptions) -> Iterator[Runner]:
    asked = [path.name for path in target.folders] if options.recipe else []
    dtypes = options.dtype or [FLOAT_VARIANTS[name] for name in asked if name in FLOAT_VARIANTS]
    cases = torch_cases(target.model, dtypes, options)
    try:
        source = target.source()
    except InputError as error:
        for case in cases:
            yield SkippedRunner(_new_record(folder, case, Subject(path="", fingerprint="")), str(error))
        return
    subject = Subject(
        path=source.reference,
        fingerprint=source.content_hash(),
        synthetic=source.synthetic,
        stand_in_for=source.stand_in_for,
    )
    for case in cases:
        bits = 32 if case.inference_precision == "f32" else 16
        yield TorchRunner(
            _new_record(folder, case, subject.model_copy(update={"weight_bits": bits})), source, options
        )
    if not options.openvino_engines:
        reason = "PyTorch would only simulate this recipe, at float speed. Time it with an OpenVINO engine."
        for name in (name for name in asked if name not in FLOAT_VARIANTS):
            case = cases[0].model_copy(
                update={"variant": name, "inference_precision": None, "kv_dtype": None}
            )
            yield SkippedRunner(_new_record(folder, case, subject), reason)


def _new_record(folder: RunFolder, case: Case, subject: Subject) -> Record:
    counts = {
        "c": case.context,
        "n": case.new_tokens,
        "b": case.batch,
        "t": case.threads,
        "s": case.streams,
        "kv": case.kv_dtype,
    }
    parts = [
        case.engine.replace("_", ""),
        case.variant,
        case.workload,
        case.kernel if case.kernel != "stock" else None,
        *(f"{letter}{value}" for letter, value in counts.items() if value),
        case.device if case.engine == "torch" else None,
    ]
    return folder.new_record(case, subject, filter(None, parts))
