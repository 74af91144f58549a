"""A variant's audit, for `ovbench inspect`."""

import json

from ovbench.artifacts.manifest import Audit
from ovbench.artifacts.variant import Variant
from ovbench.system.console import format_bytes
from ovbench.system.terminal import Column, terminal_table, wrap


def audit_json(variant: Variant, audit: Audit) -> str:
    described = (
        variant.manifest.model_dump(exclude={"audit": True, "calibration": {"sketch"}})
        if variant.manifest
        else {}
    )
    identity = {"model": variant.model, "variant": variant.name, "fingerprint": variant.fingerprint}
    return json.dumps(described | identity | {"stateful": variant.ir.stateful} | audit.model_dump(), indent=1)


def audit_table(variant: Variant, audit: Audit) -> str:
    manifest, layers = variant.manifest, audit.layers
    errors = manifest.activation_errors if manifest else {}
    columns = [
        Column("layer", [layer.name for layer in layers], numeric=False),
        Column(
            "shape",
            [
                f"{layer.experts} x " * (layer.experts > 1) + "{} x {}".format(*layer.shape)
                for layer in layers
            ],
            numeric=True,
        ),
        Column("weights", [layer.weight_type for layer in layers], numeric=False),
        Column("input", ["int8" if layer.int8_activations else "float" for layer in layers], numeric=False),
        Column(
            "int8 error",
            [f"{errors[layer.name]:.2%}" if layer.name in errors else "" for layer in layers],
            numeric=True,
        ),
        Column("zeros", [f"{layer.zeros / layer.parameters:.1%}" for layer in layers], numeric=True),
        Column("bytes", [f"{layer.weight_bytes:,}" for layer in layers], numeric=True),
    ]
    facts = [
        f"{variant.model} / {variant.name}: {format_bytes(audit.weight_bytes)}, "
        f"{len(layers)} linear layers of {audit.weight_bits:.1f} bits a weight, "
        f"KV cache {'inside the model' if variant.ir.stateful else 'as inputs'}.",
        f"Zeros in the blocks' linear weights: {audit.sparsity:.2%}.",
        f"Linear weights with int8 activations: {audit.int8_activation_share:.1%}.",
        f"Fingerprint: {variant.fingerprint}",
    ]
    if manifest:
        source = manifest.source
        facts.append(f"Source: {source.reference}" + (f" at {source.revision}" if source.revision else ""))
        facts += [
            f"Recipe, {section}: " + ", ".join(f"{key}={value}" for key, value in values.items())
            for section, values in manifest.recipe.items()
        ]
        facts += (
            [f"Calibrated on {manifest.calibration.name} (sha256 {manifest.calibration.sha256[:8]})."]
            if manifest.calibration
            else []
        )
        facts += manifest.notes
    return "\n".join(
        [terminal_table([column for column in columns if any(column.cells)]), "", *map(wrap, facts)]
    )
