"""Makes a source's GGUF files, each in a folder of its own. llama.cpp does the quantizing."""

import contextlib
import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ovbench.artifacts.llama.contents import Contents, read_contents
from ovbench.artifacts.llama.gguf_file import RECORD_FILE, WITHOUT_IMATRIX, GgufRecord, own_files_in
from ovbench.artifacts.llama.library import failure, llama, this_build
from ovbench.artifacts.locks import unused
from ovbench.artifacts.manifest import TextRecord
from ovbench.artifacts.variant import SWEEP_MARK
from ovbench.compression.duration import gguf_seconds
from ovbench.compression.plan import source_record
from ovbench.compression.settings import Building
from ovbench.compression.to_gguf.types import BITS, FLOAT_TYPES
from ovbench.models.sizes import Sizes, Widths, require_plausible
from ovbench.models.source import Source
from ovbench.system.checksums import checksum
from ovbench.system.child import call_in_child, importing
from ovbench.system.console import format_seconds, say, status
from ovbench.system.errors import InputError
from ovbench.system.files import hash_json, write_atomically
from ovbench.system.machine import require_disk, usable_cpus
from ovbench.system.model_files import description_checksums, has_tokenizer
from ovbench.system.ownership import staged_folder
from ovbench.system.scratch import scratch_folder
from ovbench.text.chats import calibration_text
from ovbench.text.corpus import Text

_QUANTIZED_FROM = "F16"


def expected_bytes(sizes: Sizes, gguf_type: str) -> int:
    return sizes.variant_bytes(Widths(BITS[gguf_type] / 8, BITS[gguf_type] / 8))


def takes_imatrix(gguf_type: str, building: Building, *, has_text: bool) -> bool:
    """`has_text` is whether the model can read any: with real weights, and a tokenizer."""
    return has_text and building.imatrix != "off" and gguf_type not in WITHOUT_IMATRIX


def make_gguf_files(source: Source, folders: Mapping[str, Path], building: Building, for_sweep: bool) -> None:
    """`folders` has the place of each type."""
    require_plausible(source.config, source.name)
    has_text = not source.synthetic and has_tokenizer(source.checkpoint)
    if building.imatrix == "on" and not has_text:
        raise InputError("An importance matrix needs real weights and a tokenizer. Leave out --imatrix on.")
    calibrated = [folder for folder in folders if takes_imatrix(folder, building, has_text=has_text)]
    text = calibration_text(building.calibration, building.chat, source.checkpoint) if calibrated else None
    parent = next(iter(folders.values())).parent
    if sizes := Sizes.of(source.config):
        written = {*folders, *(_QUANTIZED_FROM for folder in folders if folder not in FLOAT_TYPES)}
        require_disk(
            parent, sum(expected_bytes(sizes, gguf_type) for gguf_type in written), "Making GGUF files"
        )
    with contextlib.ExitStack() as locks:
        for folder in folders.values():
            locks.enter_context(unused(folder))
        weights = " with synthetic weights" * source.synthetic
        status(f"Making {', '.join(folders)} as GGUF from {source.reference}{weights} ...")
        if sizes and not source.synthetic:
            seconds = gguf_seconds(folders, sizes, with_imatrix=bool(text))
            status(f"This takes roughly {format_seconds(seconds)}.")
        call_in_child(_make, source, folders, text, building.trust_remote_code, for_sweep)


def _make(
    source: Source, folders: Mapping[str, Path], text: Text | None, trust_remote_code: bool, for_sweep: bool
) -> None:
    with importing():
        from ovbench.compression.to_gguf.importance import importance_matrix
        from ovbench.compression.to_gguf.writing import Converter
    parent = next(iter(folders.values())).parent
    converter, model = Converter(source, trust_remote_code), parent.absolute().parent.name
    means = importance_matrix(converter.model, text, trust_remote_code) if text else {}
    imatrix = converter.importance(means)
    with scratch_folder(parent) as scratch:
        floats = scratch / "floats.gguf"
        # F16 comes last, as it takes the file that the others were quantized from.
        for gguf_type in sorted(folders, key=lambda gguf_type: gguf_type == _QUANTIZED_FROM):
            final, read = folders[gguf_type], None if gguf_type in WITHOUT_IMATRIX else text
            with staged_folder(final, own_files_in(final)) as folder:
                path = folder / f"{model}-{gguf_type}.gguf"
                if gguf_type == _QUANTIZED_FROM and floats.exists():
                    floats.rename(path)
                elif gguf_type in FLOAT_TYPES:
                    converter.write(path, gguf_type)
                else:
                    if not floats.exists():
                        converter.write(floats, _QUANTIZED_FROM)
                    _quantize(floats, path, gguf_type, imatrix if read else {})
                converter.model.write_description(folder)
                contents = read_contents([path]).model_copy(update={"model": model, "config": source.config})
                _write_record(path, source, TextRecord.of(read) if read else None, contents, converter.notes)
                if for_sweep:
                    (folder / SWEEP_MARK).touch()
            say(f"Wrote {final / path.name}.")


def _quantize(floats: Path, path: Path, gguf_type: str, imatrix: Mapping[str, np.ndarray]) -> None:
    status(f"llama.cpp quantizes it to {gguf_type}{', with the importance matrix' * bool(imatrix)} ...")
    settings, entry = llama().llama_model_quantize_default_params(), llama().llama_model_imatrix_data
    settings.ftype, settings.nthread = getattr(llama(), f"LLAMA_FTYPE_MOSTLY_{gguf_type}"), usable_cpus()
    if imatrix:
        floats_at = ctypes.POINTER(ctypes.c_float)
        entries = (
            entry(name.encode(), means.ctypes.data_as(floats_at), means.size)
            for name, means in imatrix.items()
        )
        settings.imatrix = (entry * (len(imatrix) + 1))(*entries)  # An empty one ends them.
    if llama().llama_model_quantize(os.fsencode(floats), os.fsencode(path), ctypes.byref(settings)):
        raise failure(f"quantize it to {gguf_type}")


def _write_record(
    path: Path, source: Source, text: TextRecord | None, contents: Contents, notes: list[str]
) -> None:
    copies = description_checksums(path.parent)
    record = GgufRecord(
        file=path.name,
        fingerprint=hash_json(["gguf", source.content_hash, contents.type, text and text.sha256, copies]),
        checksum=checksum(path),
        source=source_record(source),
        calibration=text,
        copies=copies,
        contents=contents,
        made_with=this_build().version,
        notes=notes,
        files=sorted(file.name for file in path.parent.iterdir()),
    )
    write_atomically(path.with_name(RECORD_FILE), record.model_dump_json(indent=1))
