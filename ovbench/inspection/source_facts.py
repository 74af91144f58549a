"""What a checkpoint is, for `ovbench inspect SOURCE`: from its headers and its smallest tensors."""

import math
from collections import Counter
from typing import Any

from ovbench.models.config import layer_count_key
from ovbench.models.quantized.checkpoint import QuantizedCheckpoint, describe_layers
from ovbench.models.sizes import require_plausible
from ovbench.models.source import Source
from ovbench.models.views import Header, headers_in_own_layout
from ovbench.system.child import call_in_child
from ovbench.system.errors import InputError
from ovbench.system.terminal import Column, terminal_table, wrap

_SHOWN = (
    "quant_method",
    "format",
    "version",
    "bits",
    "group_size",
    "sym",
    "desc_act",
    "static_groups",
    "activations",
    "sparsity",
)


def source_facts(source: Source) -> dict[str, Any]:
    require_plausible(source.config, source.name)
    facts: dict[str, Any] = {
        "source": source.reference,
        "revision": source.revision,
        "model_type": source.config["model_type"],
        "layers": source.config.get(layer_count_key(source.config) or ""),
        "synthetic": source.synthetic,
        "readable": True,
        "problem": None,
    }
    settings = source.declared_quantization()
    try:
        remote = None if source.synthetic else source.remote_headers()
        facts |= {} if source.synthetic else _of_weights(source, settings, remote)
        facts["checked"] = call_in_child(
            _try_building, source, list(headers_in_own_layout(remote)) if remote else None
        )
    except InputError as error:
        facts |= {"readable": False, "problem": str(error)}
    shown = {
        key: {"value": settings.values[key], "from": settings.origins[key]}
        for key in _SHOWN
        if key in settings.values
    }
    return facts | {"settings": shown}


def source_table(facts: dict[str, Any]) -> str:
    lines = [
        "{source}: {model_type}, {layers} layers".format(**facts)
        + (f", at {facts['revision']}." if facts["revision"] else ".")
    ]
    if facts["synthetic"]:
        lines.append("A card without weights: it gets synthetic ones.")
    if "quantized_layers" in facts:
        floats = ", ".join(f"{count:,} in {kind}" for kind, count in facts["float_parameters"].items())
        lines.append(f"{facts['quantized_layers']} quantized layers. Float parameters: {floats or 'none'}.")
    if facts.get("headers_only"):
        lines.append("Its weights are not downloaded, so zero points and g_idx are checked when they are.")
    recipe = "keep" if facts.get("quantized_layers") else "int8"
    verdict = f"It can be read. Try `ovbench compress SOURCE --recipe {recipe}`."
    if not facts["readable"]:
        verdict = "It cannot be built."
    elif not facts["checked"]:
        verdict = wrap("Only its own code knows its architecture, so whether it can be built is not known.")
    settings = facts["settings"]
    columns = [
        Column("setting", list(settings), False),
        *(
            Column(title, [str(setting[title]) for setting in settings.values()], False)
            for title in ("value", "from")
        ),
    ]
    return "\n".join([*map(wrap, lines), *([terminal_table(columns)] if settings else []), verdict])


def _try_building(source: Source, remote_names: list[str] | None) -> bool:
    """All that a build checks. Returns False for a model that needs its own code, which is not run here."""
    from transformers import CONFIG_MAPPING

    from ovbench.compression.assemble.exporting import try_export
    from ovbench.models.meta_model import MetaModel, open_weights

    if source.config["model_type"] not in CONFIG_MAPPING and source.config.get("auto_map"):
        return False
    model = MetaModel(source, trust_remote_code=False)
    model.attach(open_weights(model)) if remote_names is None else model.require_place_for(remote_names)
    try_export(source, trust_remote_code=False)
    return True


def _of_weights(source: Source, settings: Any, remote: dict[str, Header] | None) -> dict[str, Any]:
    if remote is None:
        source.fetch_weights()
        checkpoint = QuantizedCheckpoint(source.checkpoint, settings)
        headers, layers = checkpoint.headers, checkpoint.layers
    else:
        headers = headers_in_own_layout(remote)
        layers = describe_layers(headers, settings, source.reference)
    floats: Counter[str] = Counter()
    for name, header in headers.items():
        if name.rpartition(".")[0] not in layers and "F" in header.dtype:
            floats[header.dtype] += math.prod(header.shape)
    return {
        "quantized_layers": len(layers),
        "float_parameters": dict(floats),
        "headers_only": remote is not None,
    }
