"""Exports the graph once, with stand-ins for its matrices, and later puts the real layers in."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import openvino as ov

from ovbench.artifacts.ir_writer import GraphWriter
from ovbench.artifacts.linears import UNCOMPRESSED_SUFFIX, find_linears
from ovbench.artifacts.variant import MODEL_XML
from ovbench.compression.assemble.experts import build_mixture
from ovbench.compression.assemble.layers import LayerBuilder, WrittenLayer
from ovbench.models.meta_model import MetaModel
from ovbench.models.mixtures import Mixture
from ovbench.models.slots import FIRST_MARKER, EmbeddingSlot, Slot
from ovbench.system.child import importing
from ovbench.system.errors import Cause, OvbenchError, summarize

# optimum-intel has not tried these with today's transformers, or patches experts that ovbench has replaced.
# Its plain patcher exports them, and the tests hold the result against transformers.
_PLAINLY_EXPORTED = ("gemma", "gemma2", "gemma3_text", "granitemoe", "gpt_oss")
_TASK = "text-generation-with-past"

# It logs an error when it cannot wrap a model such as GPT-2, and then traces it rightly without the wrapper.
logging.getLogger("openvino.frontend.pytorch.utils").setLevel(logging.CRITICAL)


def require_exportable(model: MetaModel) -> Any:
    """Before any weights are fetched. Returns the class of the exporter's settings."""
    with importing():
        import optimum.exporters.openvino.model_configs  # noqa: F401
        from optimum.exporters.tasks import TasksManager
        from optimum.intel.utils.import_utils import is_transformers_version
    kind = model.module.config.model_type
    try:
        settings = TasksManager.get_exporter_config_constructor(
            "openvino", task=_TASK, model_type=kind, library_name="transformers"
        ).func
    except (KeyError, ValueError):
        raise model.unsupported("optimum-intel has no export for it") from None
    newest = getattr(settings, "MAX_TRANSFORMERS_VERSION", None)
    if newest and kind not in _PLAINLY_EXPORTED and is_transformers_version(">", str(newest)):
        raise model.unsupported("optimum-intel exports it only with an older transformers")
    return settings


def export_skeleton(model: MetaModel, folder: Path) -> Path:
    """The exporter patches the model and its config, so `model` is of no use afterwards."""
    settings = require_exportable(model)
    with importing():
        from optimum.exporters.openvino import export_from_model
        from optimum.exporters.openvino.model_patcher import OVDecoderModelPatcher
        from optimum.intel import OVConfig
    _make_traceable(model.module)
    plainly = mock.patch.multiple(
        settings, create=True, MAX_TRANSFORMERS_VERSION=None, _MODEL_PATCHER=OVDecoderModelPatcher
    )
    try:
        with plainly if model.module.config.model_type in _PLAINLY_EXPORTED else contextlib.nullcontext():
            export_from_model(
                model.module, folder, task=_TASK, stateful=False, ov_config=OVConfig(dtype="fp32")
            )
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise model.unsupported(f"optimum-intel cannot export it ({summarize(error)[:200]})") from error
    return folder / MODEL_XML


def _make_traceable(module: Any) -> None:
    for name, buffer in module.named_buffers(remove_duplicate=False):  # Long rope gives one two names.
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer.clone())
    if (config := module.config).model_type == "qwen3_moe" and not hasattr(config, "head_dim"):
        config.head_dim = config.hidden_size // config.num_attention_heads


def assemble(skeleton: Path, slots: Sequence[Slot], layers: Mapping[str, WrittenLayer]) -> GraphWriter:
    """`slots` are those that have a stand-in."""
    writer = GraphWriter(ov.Core().read_model(skeleton))
    stand_ins = _find_stand_ins(writer.model)
    builder = LayerBuilder(writer)
    for slot in slots:
        if slot.marker not in stand_ins:
            raise OvbenchError(
                f"The export lost the layer {slot.name}, so ovbench cannot compress this architecture.",
                Cause.UNSUPPORTED,
            )
        entry, exit_ = stand_ins[slot.marker]
        if isinstance(slot, EmbeddingSlot):
            output = builder.embedding(slot.name, layers[slot.name], entry.input_value(1))
        elif isinstance(slot, Mixture):
            output = build_mixture(builder, slot, layers.__getitem__, entry.input_value(0).get_node())
        else:
            output = builder.linear(slot.name, layers[slot.name], entry.input_value(0))
        names = exit_.output(0).get_names()
        exit_.output(0).replace(output.output(0))
        output.output(0).set_names(names)
    writer.model.validate_nodes_and_infer_types()
    for linear in find_linears(
        writer.model
    ):  # The stored weights are no constants yet, so these are the rest.
        linear.matmul.set_friendly_name(linear.name + UNCOMPRESSED_SUFFIX)
    return writer


def _find_stand_ins(model: ov.Model) -> dict[int, tuple[ov.Node, ov.Node]]:
    """The first and last node of each stand-in, by its marker."""
    found = {}
    for node in model.get_ops():
        if (
            node.get_type_name() != "Sin"
            or (spread := node.input_value(0).get_node()).get_type_name() != "MatMul"
        ):
            continue
        markers = spread.input_value(1).get_node()
        if markers.get_type_name() == "Constant" and markers.data.min() == markers.data.max() >= FIRST_MARKER:
            found[int(markers.data.max())] = (spread.input_value(0).get_node(), node)
    return found
