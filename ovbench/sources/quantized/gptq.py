"""GPTQ: `qweight` is packed along the inputs, and `qzeros` along the outputs."""

from collections.abc import Callable

import numpy as np

from ovbench.errors import InputError
from ovbench.sources.quantized.integers import (
    Headers,
    Integers,
    Layer,
    Read,
    even_groups,
    group_size_of,
    misshapen,
    require_valid_groups,
    shape_of,
    unpack_words,
)
from ovbench.sources.quantized.settings import FROM_TENSORS, Settings, unreadable

_ASSUMED = "assumed, as no file says"


def describe(name: str, headers: Headers, settings: Settings) -> Layer:
    (words, outputs), zeros, scales = (
        shape_of(name, part, headers) for part in ("qweight", "qzeros", "scales")
    )
    bits, rest = divmod(32 * zeros[-1], outputs)
    if rest or bits not in (2, 3, 4, 8) or 32 * words % bits or scales != (zeros[0], outputs):
        raise misshapen(name, "GPTQ")
    if settings.values.get("format", "gptq") not in ("gptq", "gptq_v2"):
        raise unreadable("The checkpoint", f"GPTQ in the format {settings.values['format']}")
    layer = Layer(name, outputs, 32 * words // bits, bits, zeros[0])
    settings.confirm("bits", bits, name)
    settings.confirm("group_size", group_size_of(layer, settings), name)
    needs_order = (
        settings.values.get("desc_act") and layer.groups > 1 and not settings.values.get("static_groups")
    )
    if needs_order and f"{name}.g_idx" not in headers:
        raise InputError(
            f"{settings.origins['desc_act']} says act-order (desc_act), but {name} has no g_idx, "
            "so its order cannot be reconstructed. Use a revision that has g_idx, or one without act-order."
        )
    return layer


def verify(layer: Layer, has: Callable[[str], bool], read: Read, settings: Settings) -> None:
    assert layer.bits
    group_size = group_size_of(layer, settings)
    if has("g_idx"):
        require_valid_groups(layer, read("g_idx"), group_size)
        if not np.array_equal(read("g_idx"), even_groups(layer, group_size)):
            if settings.values.get("desc_act") is False and settings.origins["desc_act"] != FROM_TENSORS:
                raise settings.contradiction("desc_act", f"the g_idx of {layer.name} is out of order")
            settings.learn("desc_act", True, FROM_TENSORS)
    # A symmetric layer's zero points are all the middle code, which shows whether one was subtracted.
    stored, middle = np.unique(unpack_words(read("qzeros"), layer.bits)).tolist(), 2 ** (layer.bits - 1)
    if stored in ([middle], [middle - 1]):
        settings.confirm("format", "gptq_v2" if stored == [middle] else "gptq", layer.name)
    elif settings.values.get("sym") is True:
        raise settings.contradiction("sym", f"the zero points of {layer.name} are not all in the middle")
    settings.learn("sym", len(stored) == 1, FROM_TENSORS)
    settings.learn("format", "gptq", _ASSUMED)


def load(layer: Layer, has: Callable[[str], bool], read: Read, settings: Settings) -> Integers:
    assert layer.bits
    zeros = unpack_words(read("qzeros"), layer.bits).T
    if settings.values["format"] == "gptq":
        zeros = (zeros + 1) & (2**layer.bits - 1)
    group_of = read("g_idx") if has("g_idx") else even_groups(layer, group_size_of(layer, settings))
    return Integers(
        layer.bits, unpack_words(read("qweight").T, layer.bits), read("scales").T, zeros, group_of
    )
