"""Makes a source's GGUF files, each in a folder of its own. llama.cpp does the quantizing."""

import contextlib
import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from ovbench.compression.plan import source_record
from ovbench.compression.to_gguf.types import BITS, FLOAT_TYPES
from ovbench.models.sizes import Sizes, Widths, require_plausible
from ovbench.runtime.llama.contents import Contents, read_contents
from ovbench.runtime.llama.gguf_file import GGUF_FOLDER, RECORD_FILE, GgufRecord, gguf_folder
from ovbench.runtime.llama.library import failure, llama, this_build
from ovbench.runtime.locks import unused
from ovbench.runtime.variant import SWEEP_MARK
from ovbench.sources.source import Source
from ovbench.system.checksums import checksum
from ovbench.system.child import call_in_child, importing
from ovbench.system.console import say
from ovbench.system.files import hash_json, staged_folder, write_atomically
from ovbench.system.machine import require_disk, usable_cpus
from ovbench.system.scratch import scratch_folder

_QUANTIZED_FROM = "F16"


def expected_bytes(sizes: Sizes, gguf_type: str) -> int:
    return sizes.variant_bytes(Widths(BITS[gguf_type] / 8, BITS[gguf_type] / 8))


def make_gguf_files(
    source: Source, types: Sequence[str], model_folder: Path, *, trust_remote_code: bool, for_sweep: bool
) -> None:
    require_plausible(source.config, source.name)
    if sizes := Sizes.of(source.config):
        written = {*types, *(_QUANTIZED_FROM for own in types if own not in FLOAT_TYPES)}
        require_disk(model_folder, sum(expected_bytes(sizes, own) for own in written), "Making GGUF files")
    with contextlib.ExitStack() as locks:
        for gguf_type in types:
            locks.enter_context(unused(gguf_folder(model_folder, gguf_type)))
        weights = " with synthetic weights" * source.synthetic
        say(f"Making {', '.join(types)} as GGUF from {source.reference}{weights} ...")
        call_in_child(_make, source, types, model_folder, trust_remote_code, for_sweep)


def _make(
    source: Source, types: Sequence[str], model_folder: Path, trust_remote_code: bool, for_sweep: bool
) -> None:
    with importing():
        from ovbench.compression.to_gguf.writing import Converter
    converter, model = Converter(source, trust_remote_code), model_folder.absolute().name
    with scratch_folder(model_folder / GGUF_FOLDER) as scratch:
        floats = scratch / "floats.gguf"
        # F16 comes last, as it takes the file that the others were quantized from.
        for gguf_type in sorted(types, key=lambda own: own == _QUANTIZED_FROM):
            final = gguf_folder(model_folder, gguf_type)
            with staged_folder(final) as folder:
                path = folder / f"{model}-{gguf_type}.gguf"
                if gguf_type == _QUANTIZED_FROM and floats.exists():
                    floats.rename(path)
                elif gguf_type in FLOAT_TYPES:
                    converter.write(path, gguf_type)
                else:
                    if not floats.exists():
                        converter.write(floats, _QUANTIZED_FROM)
                    _quantize(floats, path, gguf_type)
                converter.model.write_description(folder)
                contents = read_contents([path]).model_copy(update={"model": model, "config": source.config})
                _write_record(path, source, contents, converter.notes)
                if for_sweep:
                    (folder / SWEEP_MARK).touch()
            say(f"Wrote {final / path.name}.")


def _quantize(floats: Path, path: Path, gguf_type: str) -> None:
    say(f"llama.cpp quantizes it to {gguf_type} ...")
    settings = llama().llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama(), f"LLAMA_FTYPE_MOSTLY_{gguf_type}"), usable_cpus()
    if llama().llama_model_quantize(os.fsencode(floats), os.fsencode(path), ctypes.byref(settings)):
        raise failure(f"quantize it to {gguf_type}")


def _write_record(path: Path, source: Source, contents: Contents, notes: list[str]) -> None:
    record = GgufRecord(
        file=path.name,
        fingerprint=hash_json(["gguf", source.content_hash, contents.type]),
        checksum=checksum(path),
        source=source_record(source),
        contents=contents,
        made_with=this_build().version,
        notes=notes,
        files=sorted(own.name for own in path.parent.iterdir()),
    )
    write_atomically(path.with_name(RECORD_FILE), record.model_dump_json(indent=1))
