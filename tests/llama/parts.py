"""Runs and takes apart GGUF files in ways that owe nothing to ovbench."""

from pathlib import Path

import gguf
import numpy as np

QUICK = {"workload": "generate", "context": 16, "new_tokens": 4, "rounds": 1, "seconds": 0, "threads": 1}
SCORING = {"data": "text.txt", "window": 32, "windows": 2}


def stored(gguf_type):
    return Path(f"models/wide/gguf/{gguf_type}/wide-{gguf_type}.gguf")


def flags(keywords):
    return [word for key, value in keywords.items() for word in (f"--{key.replace('_', '-')}", value)]


def logits(path, tokens):
    """Through llama-cpp-python's own class."""
    from llama_cpp import Llama

    model = Llama(
        str(path), n_ctx=len(tokens), n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    model.eval(tokens.tolist())
    return np.array(model.scores[: len(tokens)])


def rewrite(source, path, *, tensors_a_part=0, **strings):
    """As a publisher might have written it: split, or with other metadata."""
    reader = gguf.GGUFReader(source)
    architecture = reader.get_field("general.architecture").contents()
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_a_part)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture", "ovbench.")):
            inner = field.types[-1] if len(field.types) > 1 else None
            writer.add_key_value(name, strings.get(name, field.contents()), field.types[0], inner)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
