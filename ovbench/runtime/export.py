"""Writes the stateful form of a variant as a folder that stands alone."""

import shutil
from collections.abc import Callable
from pathlib import Path

from ovbench.errors import InputError, OvbenchError
from ovbench.kernels.build import KernelUnavailable
from ovbench.runtime.executed import SPARSE_RATE
from ovbench.runtime.graph_set import GraphSet
from ovbench.runtime.snippets import BATCHING_FOLDER, write_snippets
from ovbench.runtime.variant import MODEL_XML, Variant
from ovbench.sources.source import copy_model_files, has_tokenizer
from ovbench.system.child import call_in_child
from ovbench.system.console import warn
from ovbench.system.files import staged_folder, write_atomically
from ovbench.system.machine import require_disk
from ovbench.system.scratch import scratch_folder


def export_variant(
    variant: Variant,
    out: Path,
    kernel: str,
    int8_form: str | None,
    settings: dict[str, str],
    describe: Callable[[Path], str],
    *,
    last_logits: bool,
    force: bool,
    trust_remote_code: bool,
) -> None:
    """`settings` are OpenVINO's properties for its code, and `describe` gives the README of the folder."""
    out = out.resolve()
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        is_export = (
            (out / MODEL_XML).exists() and Variant.open(out).ir.stateful and out != variant.folder.resolve()
        )
        if not (force and is_export):
            remedy = "Pass --force to replace it, or choose" if is_export else "Choose"
            raise InputError(f"{out} exists already. {remedy} another --out.")
    require_disk(out.parent, variant.ir.bin.stat().st_size, "The export")
    with (
        staged_folder(out) as draft,
        scratch_folder(out.parent) as cache,
    ):
        try:
            graph_set = GraphSet.open(variant, kernel, int8_form, cache)
        except KernelUnavailable as error:
            raise InputError(str(error)) from None
        stateful = graph_set.graph("stateful")
        if graph_set.library:
            shutil.copy(graph_set.library, draft)
        shutil.copyfile(stateful.xml, draft / MODEL_XML)
        shutil.copyfile(stateful.bin, (draft / MODEL_XML).with_suffix(".bin"))
        copy_model_files(variant.folder, draft)
        if last_logits:
            call_in_child(_keep_last_logits, draft / MODEL_XML, graph_set.library)
        if (graph_set.library or graph_set.int8_form == "convolution") and not last_logits:
            call_in_child(_write_batching_folder, draft, graph_set.library)
        if has_tokenizer(draft):
            try:
                call_in_child(_convert_tokenizer, draft, trust_remote_code)
                write_snippets(draft, graph_set.library, _properties(variant, graph_set) | settings)
            except OvbenchError as error:
                warn(
                    "The tokenizer was not converted for OpenVINO GenAI; "
                    f"optimum-intel does not need that. {error}"
                )
        write_atomically(draft / "README.md", describe(draft))


def _properties(variant: Variant, graph_set: GraphSet) -> dict[str, str]:
    """Those of ovbench's rows that are not OpenVINO's defaults."""
    rate = None if graph_set.own else variant.sparse_decompression_rate
    return {"PERFORMANCE_HINT": "LATENCY", "KV_CACHE_PRECISION": "f16"} | (
        {SPARSE_RATE: str(rate)} if rate else {}
    )


def _write_batching_folder(export: Path, library: Path | None) -> None:
    from ovbench.runtime.batching import write_batching_graph
    from ovbench.runtime.ir import read_ir

    ir, folder = read_ir(export / MODEL_XML), export / BATCHING_FOLDER
    folder.mkdir()
    if not write_batching_graph(ir, library, folder / MODEL_XML):
        return shutil.rmtree(folder)
    (folder / ir.bin.name).hardlink_to(ir.bin)
    for settings in export.glob("*config.json"):
        shutil.copy(settings, folder)


def _keep_last_logits(xml: Path, library: Path | None) -> None:
    from ovbench.runtime.graphs import keep_last_logits
    from ovbench.runtime.ir import read_ir
    from ovbench.runtime.ir_writer import GraphWriter, WeightsFile
    from ovbench.runtime.loading import make_core

    ir = read_ir(xml)
    weights = WeightsFile(ir.bin, writable=True)
    weights.learn(ir)
    writer = GraphWriter.open(ir, make_core(library))
    keep_last_logits(writer.model)
    writer.write(xml, weights)


def _convert_tokenizer(folder: Path, trust_remote_code: bool) -> None:
    import openvino as ov
    from openvino_tokenizers import convert_tokenizer

    from ovbench.sources.text import load_tokenizer

    converted = convert_tokenizer(load_tokenizer(folder, trust_remote_code), with_detokenizer=True)
    for model, name in zip(converted, ("openvino_tokenizer.xml", "openvino_detokenizer.xml"), strict=True):
        ov.save_model(model, folder / name)
