"""Quantizes a tiny checkpoint into each format, slowly and plainly, and says what its weights then are."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def pack(fields, bits):
    """Along the last axis, into 32-bit words, lowest bits first."""
    count = -(-fields.shape[-1] * bits // 32)
    numbers = [sum(int(value) << (bits * place) for place, value in enumerate(row)) for row in fields]
    return np.array([np.frombuffer(number.to_bytes(4 * count, "little"), np.int32) for number in numbers])


def quantize(weight, bits, group_size, symmetric, shuffled):
    inputs, top = weight.shape[1], 2**bits - 1
    group_of = np.arange(inputs) // (group_size if group_size > 0 else inputs)
    group_of = np.random.default_rng(inputs).permutation(group_of) if shuffled else group_of
    parts = [weight[:, group_of == group] for group in range(group_of.max() + 1)]
    low, high = (
        np.stack([extreme(part, axis=1, initial=0) for part in parts], axis=1) for extreme in (np.min, np.max)
    )
    scales = ((2 * np.maximum(-low, high) if symmetric else high - low) / top).astype(np.float16)
    zeros = (
        np.full(scales.shape, 2 ** (bits - 1))
        if symmetric
        else np.rint(-low / scales).clip(0, top).astype(int)
    )
    codes = (np.rint(weight / scales[:, group_of]) + zeros[:, group_of]).clip(0, top).astype(int)
    return codes, scales, zeros, group_of


def pack_planes(fields, bits):
    planes = {3: [(0, 2), (2, 1)], 5: [(0, 4), (4, 1)], 6: [(0, 4), (4, 2)], 7: [(0, 4), (4, 2), (6, 1)]}[
        bits
    ]
    starts = range(0, fields.shape[1], 32)
    return np.hstack(
        [pack((fields[:, at : at + 32] >> low) % 2**width, width) for at in starts for low, width in planes]
    )


def gptq(codes, scales, zeros, group_of, bits, v2=False, g_idx=True, planar=False):
    packer = pack_planes if planar else pack
    tensors = {
        "qweight": packer(codes, bits).T,
        "qzeros": packer((zeros.T - (not v2)) % 2**bits, bits),
        "scales": scales.T,
    }
    return tensors | ({"g_idx": group_of.astype(np.int32)} if g_idx else {})


def awq_gemm(codes, scales, zeros, group_of, bits):
    def interleaved(values):
        return pack(
            values.reshape(len(values), -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(values.shape), 4
        )

    return {"qweight": interleaved(codes.T), "qzeros": interleaved(zeros.T), "scales": scales.T}


def awq_gemv(codes, scales, zeros, group_of, bits):
    padding = ((0, 0), (0, -scales.shape[1] % 32))
    return {
        "qweight": pack(codes, 4),
        "qzeros": pack(np.pad(zeros, padding), 4),
        "scales": np.pad(scales, padding),
    }


def packed_tensors(codes, scales, zeros, group_of, bits):
    tensors = {
        "weight_packed": pack(codes, bits),
        "weight_scale": scales,
        "weight_shape": np.array(codes.shape),
    }
    tensors |= {"weight_zero_point": pack(zeros.T, bits).T} if np.ptp(zeros) else {}
    return tensors | ({"weight_g_idx": group_of.astype(np.int32)} if (np.diff(group_of) < 0).any() else {})


def int8_tensors(codes, scales, zeros, group_of, bits, masked=False):
    weight = (codes - 128).astype(np.int8)
    masks = {
        "compressed": weight[weight != 0],
        "bitmask": np.packbits(weight != 0, axis=1, bitorder="little"),
        "shape": np.array(weight.shape),
    }
    return (masks if masked else {"weight": weight}) | {"weight_scale": scales}


def convert(
    source,
    folder,
    layout,
    bits,
    group_size,
    *,
    symmetric=False,
    shuffled=False,
    files=None,
    edit=None,
    **options,
):
    """Writes `folder` and, beside it, the float checkpoint that it stands for, which it returns."""
    expected = shutil.copytree(source, folder.with_name(f"{folder.name}-float"))
    shutil.copytree(source, folder)
    floats = {name: tensor.half() for name, tensor in load_file(source / "model.safetensors").items()}
    stored, is_conv1d = dict(floats), "transformer.wte.weight" in floats
    for name, tensor in floats.items():
        if (
            tensor.ndim == 2
            and any(part.isdigit() for part in name.split("."))
            and ".0.attention.dense" not in name
        ):
            codes, scales, zeros, group_of = quantize(
                (tensor.T if is_conv1d else tensor).float().numpy(), bits, group_size, symmetric, shuffled
            )
            weight = torch.tensor((codes - zeros[:, group_of]) * scales[:, group_of].astype(float)).float()
            floats[name] = (weight.T if is_conv1d else weight).contiguous()
            del stored[name]
            for part, values in layout(codes, scales, zeros, group_of, bits, **options).items():
                stored[name.replace("weight", part)] = torch.tensor(values).contiguous()
    if edit:
        edit(stored, floats)
    save_file(floats, expected / "model.safetensors")
    save_file(stored, folder / "model.safetensors")
    for file, settings in (files or {}).items():
        config = (
            json.loads((folder / file).read_text()) | {"quantization_config": settings}
            if file == "config.json"
            else settings
        )
        (folder / file).write_text(json.dumps(config))
    return expected
