"""Writes a variant as a folder that stands alone, and checks that it is the same model."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.artifacts import export_check
from ovbench.artifacts.drafts import DRAFT_FOLDER, open_draft, require_drafting
from ovbench.artifacts.executed import SPARSE_RATE
from ovbench.artifacts.export_folder import EXPORT, own_files_of_export, require_export_place
from ovbench.artifacts.genai_tokenizer import TOKENIZER_XMLS, convert_tokenizer
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.ir import IR
from ovbench.artifacts.kernels.build import KernelUnavailable
from ovbench.artifacts.programs import (
    BATCHING_FOLDER,
    GENERATE_FILE,
    REQUIREMENTS_FILE,
    SERVE_FILE,
    describe_deployment,
    pinned_packages,
    write_programs,
)
from ovbench.artifacts.server.deployment import Deployment
from ovbench.artifacts.variant import MODEL_XML, Variant
from ovbench.models.attention import alibi_slopes
from ovbench.system.child import call_in_child
from ovbench.system.console import say, warn
from ovbench.system.errors import InputError, OvbenchError
from ovbench.system.files import write_atomically
from ovbench.system.machine import require_disk
from ovbench.system.model_files import copy_description, has_tokenizer
from ovbench.system.ownership import Ledger, files_in, staged_folder
from ovbench.system.scratch import scratch_folder

_LAST_LOGITS_FOLDER = "last-logits"


@dataclass(frozen=True)
class ExportOptions:
    kernel: str
    int8_form: str | None
    last_logits: bool
    force: bool
    trust_remote_code: bool
    draft: Variant | str | None = None  # A small model, or lookup.


def export_variant(
    variant: Variant,
    out: Path,
    options: ExportOptions,
    settings: dict[str, str],
    of_load: dict[str, int],
    describe: Callable[[Path, Deployment], str],
) -> None:
    """`settings` are OpenVINO's properties, `of_load` the server's own, and `describe` gives the README."""
    require_export_place(out, force=options.force)
    require_disk((out := out.resolve()).parent, variant.ir.bin.stat().st_size, "The export")
    with (
        staged_folder(out, own_files_of_export(out), waits=False) as draft,
        scratch_folder(out.parent) as cache,
    ):
        require_export_place(out, force=options.force)  # Another export may have ended just before the lock.
        try:
            graph_set = GraphSet.open(variant, options.kernel, options.int8_form, cache)
        except KernelUnavailable as error:
            raise InputError(str(error)) from None
        graph_folder = _write_model(draft, graph_set, options.last_logits)
        deployment = describe_deployment(
            draft,
            out.name,
            _properties(variant, graph_set) | settings,
            graph_folder=graph_folder,
            draft=_write_draft(draft, graph_set, options.draft) if options.draft else None,
            library=graph_set.library.name if graph_set.library else None,
            is_paged=graph_set.is_paged,
            **of_load,
        )
        if prompts := has_tokenizer(draft) and _give_tokenizer(draft, variant, options.trust_remote_code):
            write_programs(draft, deployment)
            _check(draft, graph_set, deployment, prompts)
        pins = pinned_packages(serves=bool(prompts))
        write_atomically(draft / REQUIREMENTS_FILE, "".join(f"{line}\n" for line in pins))
        write_atomically(draft / "README.md", describe(draft, deployment))
        Ledger(draft, EXPORT).note(files_in(draft))


def _write_model(draft: Path, graph_set: GraphSet, last_logits: bool) -> str | None:
    stateful, config, library = graph_set.graph("stateful"), graph_set.variant.config, graph_set.library
    if library:
        shutil.copy(library, draft)
    shutil.copyfile(stateful.xml, draft / MODEL_XML)
    shutil.copyfile(stateful.bin, (draft / MODEL_XML).with_suffix(".bin"))
    copy_description(graph_set.variant.folder, draft)
    return call_in_child(_write_graphs, draft, library, config, graph_set.is_paged, last_logits)


def _write_draft(export: Path, graph_set: GraphSet, draft: Variant | str) -> str:
    require_drafting(graph_set)
    if isinstance(draft, str):
        return draft
    (folder := export / DRAFT_FOLDER).mkdir()
    stateful = open_draft(draft, graph_set).graph("stateful")
    shutil.copyfile(stateful.bin, (folder / MODEL_XML).with_suffix(".bin"))
    call_in_child(_write_draft_graph, stateful, graph_set.library, draft.config, folder / MODEL_XML)
    return DRAFT_FOLDER


def _write_draft_graph(ir: IR, library: Path | None, config: dict[str, Any], xml: Path) -> None:
    from ovbench.artifacts.batching import write_batching_graph

    write_batching_graph(ir, library, config, xml)


def _properties(variant: Variant, graph_set: GraphSet) -> dict[str, str]:
    """Those of ovbench's rows that are not OpenVINO's defaults."""
    rate = None if graph_set.our_kernel else variant.sparse_decompression_rate
    return {"PERFORMANCE_HINT": "LATENCY"} | ({SPARSE_RATE: str(rate)} if rate else {})


def _write_graphs(
    export: Path, library: Path | None, config: dict[str, Any], is_paged: bool, last_logits: bool
) -> str | None:
    """Returns the folder of GenAI's graph, whose head runs on no token in vain, if it needs its own."""
    from ovbench.artifacts.batching import write_batching_graph
    from ovbench.artifacts.ir import read_ir

    ir, folder = read_ir(export / MODEL_XML), export / (BATCHING_FOLDER if is_paged else _LAST_LOGITS_FOLDER)
    folder.mkdir()
    if not is_paged:
        _rewrite(ir.xml, library, folder / MODEL_XML, [], last_logits=True)
    elif not (write_batching_graph(ir, library, config, folder / MODEL_XML) or last_logits):
        shutil.rmtree(folder)
        return None
    if (slopes := alibi_slopes(config)) or last_logits:  # People give GenAI the export's own folder too.
        _rewrite(ir.xml, library, ir.xml, slopes, last_logits=last_logits)
    (folder / ir.bin.name).hardlink_to(ir.bin)
    for settings in export.glob("*config.json"):
        shutil.copy(settings, folder)
    return folder.name


def _rewrite(
    source: Path, library: Path | None, xml: Path, slopes: list[float], *, last_logits: bool
) -> None:
    from ovbench.artifacts.batching import show_alibi
    from ovbench.artifacts.graphs import keep_last_logits
    from ovbench.artifacts.ir import read_ir
    from ovbench.artifacts.ir_writer import GraphWriter, WeightsFile
    from ovbench.artifacts.loading import make_core

    ir = read_ir(source)
    weights = WeightsFile(ir.bin, writable=True)
    weights.learn(ir)
    writer = GraphWriter.open(ir, make_core(library))
    if slopes:
        show_alibi(writer.model, slopes)
    if last_logits:
        keep_last_logits(writer.model)
    writer.write(xml, weights)


def _give_tokenizer(draft: Path, variant: Variant, trust_remote_code: bool) -> list[list[int]] | None:
    """The prompts to check with, if GenAI takes it. Programs that misread text would be worse than none."""
    try:
        return call_in_child(_convert_and_tokenize, draft, variant.config, trust_remote_code)
    except OvbenchError as error:
        warn(f"It gets no programs for OpenVINO GenAI, and optimum-intel needs none. {error}")
        for xml in (draft / name for name in TOKENIZER_XMLS):
            xml.unlink(missing_ok=True)
            xml.with_suffix(".bin").unlink(missing_ok=True)
        return None


def _convert_and_tokenize(draft: Path, config: dict[str, Any], trust_remote_code: bool) -> list[list[int]]:
    return export_check.probe_prompts(convert_tokenizer(draft, trust_remote_code), config)


def _check(draft: Path, graph_set: GraphSet, deployment: Deployment, prompts: list[list[int]]) -> None:
    """Each loads the model in a process of its own, so that memory holds it once."""
    say(f"Checking its programs against the stored graph, on up to {len(prompts[-1]):,} tokens ...")
    try:
        answers = {
            name: call_in_child(export_check.answers_of, draft / name, prompts)
            for name in (GENERATE_FILE, SERVE_FILE)
        }
        stored = graph_set.graph("stored")
        call_in_child(
            export_check.require_agreement, stored, graph_set.library, deployment.properties, prompts, answers
        )
    except OvbenchError as error:
        raise OvbenchError(
            f"The export failed its check, and was not kept. {error} "
            f"optimum-intel can load {graph_set.variant.folder} as it is."
        ) from None
