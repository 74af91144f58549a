"""GPTQ: `qweight` is packed along the inputs, and `qzeros` along the outputs."""

from collections.abc import Callable

import numpy as np

from ovbench.models.quantized.integers import (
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
from ovbench.models.quantized.settings import FROM_TENSORS, Settings, unreadable
from ovbench.system.errors import InputError

_WORD_BITS = {"I8": 8, "U8": 8, "I16": 16, "I32": 32, "I64": 64}
_OLD_THREE_BIT_OFFSETS = np.array([0x24924924, 0x92492492, 0x49249249], np.uint32)
_PLANAR = "gptq_p"  # Its zero points are as in gptq_v2.
_ASSUMED = "assumed, as no file says"


def describe(name: str, headers: Headers, settings: Settings) -> Layer:
    (words, outputs), zeros, scales = (
        shape_of(name, part, headers) for part in ("qweight", "qzeros", "scales")
    )
    word_bits = _WORD_BITS.get(headers[f"{name}.qweight"].dtype, 0)  # GPTQModel's pack_dtype.
    bits, rest = divmod(word_bits * zeros[-1], outputs)
    if rest or not 2 <= bits <= 8 or word_bits * words % bits or scales != (zeros[0], outputs):
        raise misshapen(name, "GPTQ")
    if settings.values.get("format", "gptq") not in ("gptq", "gptq_v2", _PLANAR):
        raise unreadable("The checkpoint", f"GPTQ in the format {settings.values['format']}")
    layer = Layer(name, outputs, word_bits * words // bits, bits, zeros[0])
    settings.confirm("bits", bits, name)
    settings.confirm("group_size", group_size_of(layer, settings), name)
    needs_order = (
        settings.of_layer(name, "desc_act") and layer.groups > 1 and not settings.values.get("static_groups")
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
            if (
                settings.of_layer(layer.name, "desc_act") is False
                and settings.origins["desc_act"] != FROM_TENSORS
            ):
                raise settings.contradiction("desc_act", f"the g_idx of {layer.name} is out of order")
            settings.learn("desc_act", True, FROM_TENSORS)
    # A symmetric layer's zero points are all the middle code, which shows whether one was subtracted.
    middle = 2 ** (layer.bits - 1)
    stored = np.unique((_zero_points(layer, read, settings, "gptq") - 1) & (2 * middle - 1)).tolist()
    if stored in ([middle], [middle - 1]):
        found = "gptq_v2" if stored == [middle] else "gptq"
        settings.learn("format", found, FROM_TENSORS)
        declared = "gptq_v2" if settings.values["format"] == _PLANAR else settings.values["format"]
        if declared != found and settings.origins["format"] != FROM_TENSORS:
            raise settings.contradiction("format", f"{layer.name} has format {found}")
    elif settings.of_layer(layer.name, "sym") is True:
        raise settings.contradiction("sym", f"the zero points of {layer.name} are not all in the middle")
    settings.learn("sym", len(stored) == 1, FROM_TENSORS)
    settings.learn("format", "gptq", _ASSUMED)


def load(layer: Layer, has: Callable[[str], bool], read: Read, settings: Settings) -> Integers:
    assert layer.bits
    zeros = _zero_points(layer, read, settings, settings.values["format"]).T
    group_of = read("g_idx") if has("g_idx") else even_groups(layer, group_size_of(layer, settings))
    codes = _unpacked(read("qweight").T, layer.bits, settings)
    return Integers(layer.bits, codes, read("scales").T, zeros, group_of)


def _unpacked(words: np.ndarray, bits: int, settings: Settings) -> np.ndarray:
    """In planes, 32 codes take `bits` words: their lowest 4 bits, then the next 2, then the last one."""
    if not (bits in (5, 6, 7) or (bits == 3 and settings.values.get("format") == _PLANAR)):
        return unpack_words(words, bits)
    if words.itemsize != 4 or words.shape[-1] % bits:
        raise unreadable("The checkpoint", f"GPTQ with {bits} bits in other than planes of 32 codes")
    blocks, first = words.reshape(len(words), -1, bits), 0
    codes = np.zeros((*blocks.shape[:2], 32), np.uint8)
    for width in (width for width in (4, 2, 1) if bits & width):
        codes |= unpack_words(blocks[..., first : first + width], width) << first
        first += width
    return codes.reshape(len(words), -1)


def _zero_points(layer: Layer, read: Read, settings: Settings, form: str) -> np.ndarray:
    """The first format stores each one less. GPTQModel subtracts from whole words, so a zero borrows."""
    assert layer.bits
    words, bits = read("qzeros"), layer.bits
    if form != "gptq":
        return _unpacked(words, bits, settings)
    each_alone = (_unpacked(words, bits, settings) + 1) & (2**bits - 1)
    if "gptqmodel" not in str(settings.values.get("meta")).lower():
        return each_alone
    unsigned = words.view(f"u{words.itemsize}")
    if 8 % bits == 0:
        ones = sum(1 << place for place in range(0, 8 * words.itemsize, bits))
        return unpack_words(unsigned + unsigned.dtype.type(ones), bits)
    if bits != 3 or words.itemsize != 4 or settings.values.get("format") == _PLANAR:
        return each_alone
    # No file tells the older versions apart, but read the wrong way, zero points lie far from the middle.
    older = unpack_words(unsigned + np.resize(_OLD_THREE_BIT_OFFSETS, words.shape[-1]), bits)
    return min(each_alone, older, key=lambda zeros: np.abs(zeros - 3.75).mean())
