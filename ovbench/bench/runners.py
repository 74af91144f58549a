"""Makes the runner and the result file of each case."""

from collections.abc import Iterator

from ovbench.bench.cases import openvino_cases, require_within_limit, torch_cases
from ovbench.bench.engines.benchmark_app import BenchmarkAppRunner
from ovbench.bench.engines.openvino_engine import OpenVinoRunner
from ovbench.bench.engines.pytorch import TorchRunner
from ovbench.bench.engines.runner import Runner, SkippedRunner
from ovbench.bench.shapes import step_group
from ovbench.compress.targets import Target
from ovbench.errors import InputError
from ovbench.files import hash_json
from ovbench.options import FLOAT_NAMES, RunOptions
from ovbench.results.schema import Case, Subject
from ovbench.results.store import Record, RunFolder
from ovbench.runtime.variant import Variant, subject_of_source

_SIMULATED = "PyTorch would only simulate its quantization, at float speed. Time it with an OpenVINO engine."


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
    cases = torch_cases(target.model, options)
    try:
        source = target.source()
        if source.is_quantized():
            raise InputError(_SIMULATED)
    except InputError as error:
        for case in cases:
            yield SkippedRunner(_new_record(folder, case, Subject(path="", fingerprint="")), str(error))
        return
    for case in cases:
        subject = subject_of_source(source, str(case.inference_precision))
        yield TorchRunner(_new_record(folder, case, subject), source, options)
    if options.recipe and not options.openvino_engines:
        for name in (name for name in target.names if name not in FLOAT_NAMES.values()):
            case = cases[0].model_copy(
                update={"variant": name, "inference_precision": None, "kv_dtype": None}
            )
            yield SkippedRunner(_new_record(folder, case, subject), _SIMULATED)


def _new_record(folder: RunFolder, case: Case, subject: Subject) -> Record:
    counts = {
        "c": case.context,
        "n": case.new_tokens,
        "b": case.batch,
        "t": case.threads,
        "sockets": case.sockets,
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
