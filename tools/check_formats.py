"""Quantizes a tiny Llama with each format's own tools, and holds ovbench's `keep` against their output.

Their releases pin other versions of torch and transformers, so they go in a scratch folder without those:

    pip install --no-deps --target TOOLS auto-gptq autoawq compressed-tensors loguru

With --write, it instead saves a real Llama-like model as two 4-bit checkpoints, for `ovbench run` to time.
"""

import argparse
import copy
import functools
import importlib
import json
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.variant import Variant
from ovbench.compression.build import build
from ovbench.compression.plan import plan_jobs
from ovbench.compression.recipe.loading import load_recipes
from ovbench.engines.openvino.scored import OpenVinoModel
from ovbench.models.source import resolve_source
from ovbench.results.schema import Case

GROUP = 64


def module_of(tools: Path, name: str) -> Any:
    """Without its packages' own imports, which need the versions that they pin."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), types.ModuleType(".".join(parts[:depth])))
        package.__path__ = [str(tools.joinpath(*parts[:depth]))]
    return importlib.import_module(name)


def linears(model: Any) -> Iterator[tuple[str, Any]]:
    return iter([(name, layer) for name, layer in model.named_modules() if name.endswith("_proj")])


def save(model: Any, folder: Path, file: str, settings: dict[str, Any]) -> None:
    model.config.save_pretrained(folder)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    (folder / file).write_text(json.dumps(settings))


def with_autogptq(tools: Path, model: Any, folder: Path, **settings: Any) -> Any:
    """Returns the packed model, which AutoGPTQ can run on a CPU."""
    torch.cuda.synchronize = lambda: None
    for name, layer in linears(model):
        gptq = module_of(tools, "auto_gptq.quantization.gptq").GPTQ(layer)
        gptq.quantizer.configure(settings["bits"], perchannel=True, sym=settings["sym"])
        gptq.add_batch(
            torch.randn(1, 1024, layer.in_features) * torch.rand(layer.in_features), torch.empty(0)
        )
        parameters = gptq.fasterquant(group_size=settings["group_size"], actorder=settings["desc_act"])
        packed = module_of(tools, "auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
            settings["bits"], settings["group_size"], layer.in_features, layer.out_features, False
        )
        packed.pack(layer, *parameters)
        model.set_submodule(name, packed)
    save(model, folder, "quantize_config.json", settings)
    return model


def with_autoawq(tools: Path, model: Any, folder: Path, version: str) -> Any:
    """Returns the model that its packers were given: GEMV runs only on a GPU."""
    packer = getattr(module_of(tools, f"awq.modules.linear.{version.lower()}"), f"WQLinear_{version}")
    packed = copy.deepcopy(model)
    for name, layer in linears(model):
        groups = layer.weight.unflatten(1, (-1, GROUP))
        scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half().float()
        zeros = (-groups.amin(-1) / scales).round()
        groups.copy_(
            (((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15) - zeros[..., None])
            * scales[..., None]
        )
        parameters = (
            (scales, zeros) if version == "GEMV" else (scales.t().contiguous(), zeros.t().contiguous())
        )
        packed.set_submodule(name, packer.from_linear(layer, 4, GROUP, False, *parameters))
    save(packed, folder, "quant_config.json", {"w_bit": 4, "q_group_size": GROUP, "version": version})
    return model


def with_compressed_tensors(tools: Path, model: Any, folder: Path, scheme: str) -> Any:
    """Returns the model with the weights that its library computes with."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    packed = copy.deepcopy(model)
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(packed, config)
    for name, layer in linears(packed):
        settings = layer.quantization_scheme.weights
        groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), settings)
        layer.weight_scale.copy_(scale)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zero)
        model.get_submodule(name).weight.copy_(
            quantization.fake_quantize(layer.weight, scale, zero, settings)
        )
    compressor = ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    packed.save_pretrained(folder)
    compressor.update_config(str(folder))
    return model


FORMS = {
    "AutoGPTQ 4 bits, act-order": functools.partial(
        with_autogptq, bits=4, group_size=32, sym=False, desc_act=True
    ),
    "AutoGPTQ 3 bits, act-order": functools.partial(
        with_autogptq, bits=3, group_size=GROUP, sym=True, desc_act=True
    ),
    "AutoGPTQ 2 bits": functools.partial(with_autogptq, bits=2, group_size=64, sym=True, desc_act=False),
    "AutoGPTQ 8 bits, one group": functools.partial(
        with_autogptq, bits=8, group_size=-1, sym=False, desc_act=False
    ),
    **{
        f"AutoAWQ {version}": functools.partial(with_autoawq, version=version) for version in ("GEMM", "GEMV")
    },
    **{
        f"compressed-tensors {scheme}": functools.partial(with_compressed_tensors, scheme=scheme)
        for scheme in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8")
    },
}


def write_checkpoints(tools: Path, source: str, out: Path) -> None:
    forms = {
        "awq": functools.partial(with_autoawq, version="GEMM"),
        "gptq-act-order": functools.partial(
            with_autogptq, bits=4, group_size=GROUP, sym=False, desc_act=True
        ),
    }
    for name, quantize in forms.items():
        model = LlamaForCausalLM.from_pretrained(source, dtype=torch.float32)
        model.get_input_embeddings().half()  # As published checkpoints have their ends.
        model.get_output_embeddings().half()
        quantize(tools, model, out / name)
        AutoTokenizer.from_pretrained(source).save_pretrained(out / name)
        print(f"{out / name}: {(out / name / 'model.safetensors').stat().st_size:,} bytes", flush=True)


def kept_logits(folder: Path, tokens: np.ndarray) -> np.ndarray:
    source = resolve_source(str(folder))
    jobs = plan_jobs(source, load_recipes(["keep"]), None, folder / "models")
    build(source, jobs, None, force=True, trust_remote_code=False)
    case = Case(model="", variant="keep", engine="openvino", inference_precision="f32", threads=1)
    model = OpenVinoModel(case, GraphSet.open(Variant.open(jobs[0].folder), "stock", None, folder)).load()
    return np.stack([np.concatenate([piece.copy() for _, piece in model.logits(row)]) for row in tokens])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tools", type=Path)
    parser.add_argument("--write", nargs=2, metavar=("SOURCE", "FOLDER"))
    options = parser.parse_args()
    tools = options.tools
    sys.path.append(str(tools))
    torch.manual_seed(0)
    if options.write:
        write_checkpoints(tools, options.write[0], Path(options.write[1]))
        return
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "num_attention_heads": 4}
    dense = LlamaForCausalLM(LlamaConfig(vocab_size=256, initializer_range=0.06, **sizes)).eval()
    tokens, errors = torch.randint(256, (2, 16)), {}
    for name, quantize in FORMS.items():
        with tempfile.TemporaryDirectory() as scratch:
            expected = quantize(tools, copy.deepcopy(dense), Path(scratch))(tokens).logits.float().numpy()
            errors[name] = np.linalg.norm(
                kept_logits(Path(scratch), tokens.numpy()) - expected
            ) / np.linalg.norm(expected)
        print(f"{name}: the logits differ by {errors[name]:.4%}", flush=True)
    sys.exit(int(max(errors.values()) > 0.01))


if __name__ == "__main__":
    main()
