"""Checkpoints in further layouts, each read back against the floats that it stands for."""

import functools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ovbench
from ovbench.artifacts.variant import Variant
from ovbench.models.meta_model import MetaModel, open_weights
from ovbench.models.source import resolve_source
from tests import tiny
from tests.sources import packers

AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True, "data_type": "int"}
GPTQ_MODEL = {"quant_method": "gptq", "sym": False, "meta": {"quantizer": ["gptqmodel:2.0.0"]}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.make_checkpoint(
        tmp_path_factory.mktemp("even") / "Even", "qwen3", config={"attention_bias": True}
    )


def tensors_of(folder):
    model = MetaModel(resolve_source(str(folder)), False)
    model.attach(open_weights(model))
    found = {name: tensor for name, tensor in model.module.state_dict().items() if "norm" in name}
    with model.filled(model.slots):
        for slot in model.slots:
            found |= {slot.name: slot.matrix} | ({f"{slot.name}.bias": slot.offsets} if slot.biased else {})
    return found


def assert_same(folder, expected):
    torch.testing.assert_close(tensors_of(folder), tensors_of(expected), rtol=1e-5, atol=1e-7)


def assert_built(folder, expected, recipe):
    (variant,), tokens = ovbench.compress(folder, recipe, out=folder.parent), tiny.some_tokens()
    found = tiny.openvino_logits(variant / "openvino_model.xml", tokens, 20)
    assert tiny.relative_error(found, tiny.torch_logits(expected, tokens)) < 0.03
    return Variant.open(variant)


def declaring(**settings):
    return {"config.json": settings}


@pytest.mark.parametrize(
    ("packing", "layout", "options"),
    [
        ("auto_round:auto_gptq", packers.gptq, {"g_idx": False}),
        ("auto_round", packers.gptq, {"g_idx": False, "v2": True}),
        ("auto_round:auto_awq", packers.awq_gemm, {}),
    ],
)
def test_auto_round(source, tmp_path, packing, layout, options):
    plain = "model.layers.0.mlp.up_proj"

    def leave_one_plain(stored, floats):
        for name in [name for name in stored if name.startswith(plain)]:
            del stored[name]
        stored[f"{plain}.weight"] = floats[f"{plain}.weight"]

    files = declaring(**AUTO_ROUND, packing_format=packing, extra_config={plain: {"bits": 16}})
    folder = tmp_path / "q"
    expected = packers.convert(
        source, folder, layout, 4, 32, symmetric=True, files=files, edit=leave_one_plain, **options
    )
    assert_same(folder, expected)
    if "gptq" in packing:
        assert_built(folder, expected, "keep")


def as_gptq_model(codes, scales, zeros, group_of, bits, offsets, word=np.int32):
    """It subtracts from whole words."""
    tensors = packers.gptq(codes, scales, zeros, group_of, bits, v2=True)
    words = tensors["qzeros"].view(np.uint32)
    tensors["qzeros"] = (words - np.resize(np.array(offsets, np.uint32), words.shape[1])).view(word)
    return tensors | {"qweight": np.ascontiguousarray(tensors["qweight"].T).view(word).T}


@pytest.mark.parametrize(
    ("bits", "offsets"), [(4, [0x11111111]), (2, [0x55555555]), (3, [0x24924924, 0x92492492, 0x49249249])]
)
def test_gptq_models_zero_points_borrow(tmp_path, bits, offsets):
    def lift(model):
        model.model.layers[0].mlp.up_proj.weight[::5].abs_()  # Their zero point is 0.

    source = tiny.make_checkpoint(tmp_path / "Lifted", "qwen3", lift)
    expected = packers.convert(
        source, tmp_path / "q", as_gptq_model, bits, 32, files=declaring(**GPTQ_MODEL), offsets=offsets
    )
    assert_same(tmp_path / "q", expected)


@pytest.mark.parametrize("word", [np.int8, np.int16])
def test_gptq_in_narrow_words(source, tmp_path, word):
    files = declaring(quant_method="gptq", checkpoint_format="gptq_v2")
    expected = packers.convert(
        source, tmp_path / "q", as_gptq_model, 4, 32, files=files, offsets=[0], word=word
    )
    assert_same(tmp_path / "q", expected)


def test_gptqs_dynamic_rules_override_sym_and_act_order(source, tmp_path):
    settings = {"quant_method": "gptq", "sym": True, "desc_act": False}
    files = declaring(**settings, dynamic={r"+:.*\.layers\..*": {"sym": False, "desc_act": True}})
    assert_same(
        tmp_path / "q",
        packers.convert(source, tmp_path / "q", packers.gptq, 4, 32, shuffled=True, files=files),
    )


def in_whole_fields(codes, scales, zeros, group_of, bits):
    each = 32 // bits
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % each)))
    words = packers.pack(padded.reshape(-1, each), bits).reshape(len(codes), -1)
    return packers.packed_tensors(codes, scales, zeros, group_of, bits) | {"weight_packed": words}


in_planes = functools.partial(packers.gptq, v2=True, planar=True)


def in_bytes(codes, scales, zeros, group_of, bits):
    return {"weight": (codes - 2 ** (bits - 1)).astype(np.int8), "weight_scale": scales}


@pytest.mark.parametrize(
    ("layout", "bits"),
    [
        (in_planes, 3),
        (in_planes, 5),
        (in_planes, 6),
        (in_planes, 7),
        (packers.packed_tensors, 3),
        (in_whole_fields, 6),
        (in_bytes, 4),
    ],
)
def test_other_widths(source, tmp_path, layout, bits):
    groups = {"all": {"weights": {"num_bits": bits, "group_size": 32}}}
    files = declaring(quant_method="compressed-tensors", config_groups=groups)
    if layout is in_planes:
        files, source = (
            declaring(**GPTQ_MODEL, checkpoint_format="gptq_p"),
            tiny.make_checkpoint(tmp_path / "even", "qwen3"),
        )
    expected = packers.convert(
        source, tmp_path / "q", layout, bits, 32, symmetric=layout is not in_planes, files=files
    )
    assert_same(tmp_path / "q", expected)
    if bits in (4, 5):
        stored = assert_built(tmp_path / "q", expected, "keep").audit.layers[0].weight_type
        assert stored == {4: "i4", 5: "u8"}[bits]


def test_a_rotation_is_refused(source, tmp_path):
    packers.convert(
        source, tmp_path / "q", packers.gptq, 4, 32, files=declaring(quant_method="gptq", rotation="hadamard")
    )
    with pytest.raises(ovbench.InputError, match=r"a rotation \(rotation\)"):
        ovbench.compress(tmp_path / "q", "keep", out=tmp_path)


def rewritten(source, root, change, **settings):
    """`change` gives a tensor's stored parts by their suffixes, and its floats."""
    stored, floats = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        parts, floats[name] = change(name, tensor)
        stored |= {name + suffix: part.contiguous() for suffix, part in parts.items()}
    config = json.loads((source / "config.json").read_text())
    for folder, tensors, more in (
        (root / "q", stored, {"quantization_config": settings}),
        (root / "f", floats, {}),
    ):
        folder.mkdir()
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors"
        )
        (folder / "config.json").write_text(json.dumps(config | more))
    return root / "q", root / "f"


def test_the_old_bitmask_covers_every_tensor(source, tmp_path):
    def mask(name, tensor):
        tensor = tensor * (torch.rand(tensor.shape) > 0.5) if "proj" in name else tensor
        bits = torch.tensor(np.packbits(tensor.numpy() != 0, axis=-1, bitorder="little"))
        parts = {".shape": torch.tensor(tensor.shape), ".compressed": tensor[tensor != 0], ".bitmask": bits}
        return parts | {".row_offsets": torch.tensor(0)}, tensor

    folder, expected = rewritten(
        source,
        tmp_path,
        mask,
        quant_method="compressed-tensors",
        sparsity_config={"format": "sparse-bitmask"},
    )
    assert_same(folder, expected)
    assert assert_built(folder, expected, "fp32").audit.sparsity == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("suffix", "block", "settings"),
    [
        ("_scale_inv", (48, 48), {"quant_method": "fp8", "weight_block_size": [48, 48]}),
        ("_scale", (1, 999), {"quant_method": "compressed-tensors"}),
        ("_scale", (999, 999), {"quant_method": "fp8"}),
    ],
)
def test_fp8(source, tmp_path, suffix, block, settings):
    def narrow(name, tensor):
        if not name.endswith("proj.weight"):
            return {"": tensor}, tensor
        rows, columns = (torch.arange(size) // edge for size, edge in zip(tensor.shape, block, strict=True))
        scales = torch.rand(rows[-1] + 1, columns[-1] + 1) / 100 + 0.002
        codes = (tensor / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        return {"": codes, suffix: scales.squeeze() if min(block) > 99 else scales}, codes.float() * scales[
            rows
        ][:, columns]

    folder, expected = rewritten(source, tmp_path, narrow, **settings)
    assert_same(folder, expected)
    if "inv" in suffix:
        assert "FP8 weights are widened" in assert_built(folder, expected, "keep").manifest.notes[0]


def test_mxfp4_reads_as_transformers_widens_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def narrow(name, tensor):
        if not name.endswith("_proj") or tensor.ndim != 3:
            return {"": tensor}, tensor
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 123, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales).float()

    assert_same(
        *rewritten(tiny.make_checkpoint(tmp_path / "Oss", "gpt_oss"), tmp_path, narrow, quant_method="mxfp4")
    )


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_read_alike_fused_or_one_by_one(tmp_path, kind):
    fused, apart = (
        tiny.make_checkpoint(tmp_path / str(form), kind, save_original_format=form) for form in (False, True)
    )
    assert load_file(fused / "model.safetensors").keys() != load_file(apart / "model.safetensors").keys()
    assert_same(fused, apart)


def test_a_mixture_in_gptq_keeps_its_integers(tmp_path):
    def float_routers(stored, floats):
        for name in [name for name in stored if ".gate." in name]:
            del stored[name]
        stored |= {name: tensor for name, tensor in floats.items() if ".gate." in name}

    source = tiny.make_checkpoint(tmp_path / "Mixed", "mixtral", config={"num_local_experts": 8})
    expected = packers.convert(source, tmp_path / "q", packers.gptq, 4, 32, shuffled=True, edit=float_routers)
    assert {
        layer.weight_type for layer in assert_built(tmp_path / "q", expected, "keep").audit.layers[:-1]
    } == {"u4"}
