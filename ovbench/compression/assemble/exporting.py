"""Exports the graph once with optimum-intel, with stand-ins for its matrices."""

import dataclasses
import functools
import logging
import warnings
from pathlib import Path
from typing import Any

import torch

from ovbench.artifacts.variant import MODEL_XML
from ovbench.models.meta_model import MetaModel, open_weights
from ovbench.models.source import Source
from ovbench.system.child import importing
from ovbench.system.errors import summarize
from ovbench.system.scratch import scratch_folder

# optimum-intel has not tried these with today's transformers, or patches experts that ovbench has replaced.
# Its plain patcher exports them, and the tests hold the result against transformers.
_PLAINLY_EXPORTED = ("gemma", "granitemoe", "gpt_oss")
# Their experts are replaced too. A hybrid with attention alone needs none of its family's treatment.
_EXPORTED_LIKE = {"qwen3_5_moe_text": "qwen3_5_text"}
_WITH_ATTENTION_ALONE = {"granitemoehybrid": "granitemoe"}

# It logs an error when it cannot wrap a model such as GPT-2, and then traces it rightly without the wrapper.
logging.getLogger("openvino.frontend.pytorch.utils").setLevel(logging.CRITICAL)


def require_exportable(model: MetaModel) -> Any:
    """Before any weights are fetched. Returns the class of the exporter's settings."""
    with importing():
        import optimum.exporters.openvino.model_configs  # noqa: F401
        from optimum.exporters.openvino.model_patcher import OVDecoderModelPatcher
        from optimum.exporters.tasks import TasksManager
        from optimum.intel.utils.import_utils import is_transformers_version
    config = model.module.config
    is_recurrent = "linear_attention" in (getattr(config, "layer_types", None) or ())
    kind = (_EXPORTED_LIKE if is_recurrent else _WITH_ATTENTION_ALONE).get(
        config.model_type, config.model_type
    )
    try:
        settings = TasksManager.get_exporter_config_constructor(
            "openvino", task="text-generation-with-past", model_type=kind, library_name="transformers"
        ).func
    except (KeyError, ValueError):
        raise model.unsupported("optimum-intel has no export for it") from None
    if kind in _PLAINLY_EXPORTED:
        plainly = {"MAX_TRANSFORMERS_VERSION": None, "_MODEL_PATCHER": OVDecoderModelPatcher}
        return type(settings.__name__, (settings,), plainly)
    newest = getattr(settings, "MAX_TRANSFORMERS_VERSION", None)
    if newest and is_transformers_version(">", str(newest)):
        raise model.unsupported("optimum-intel exports it only with an older transformers")
    return {"qwen3_5_text": _with_positions, "gemma4_text": _with_whole_cache}.get(kind, lambda same: same)(
        settings
    )


def try_export(source: Source, trust_remote_code: bool) -> None:
    """Without the weights, for a refusal that need not wait for them."""
    model = MetaModel(dataclasses.replace(source, synthetic=True), trust_remote_code)
    model.attach(open_weights(model))
    with scratch_folder() as scratch:
        export_skeleton(model, scratch)


def export_skeleton(model: MetaModel, folder: Path) -> Path:
    """The exporter patches the model and its config, so `model` is of no use afterwards."""
    form = require_exportable(model)
    with importing():
        from optimum.exporters.openvino import convert, export
        from optimum.intel import OVConfig
    # The check traces the same input again, which takes a third of the export and says nothing of others.
    convert.allow_skip_tracing_check = lambda *_: True
    _make_traceable(model.module)
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
    try:
        settings = form(model.module.config, task="text-generation", use_past=True, use_past_in_inputs=True)
        export(
            model.module, settings, folder / MODEL_XML, ov_config=OVConfig(dtype="fp32"), stateful=False,
            library_name="transformers",
        )  # fmt: skip
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise model.unsupported(f"optimum-intel cannot export it ({summarize(error)[:200]})") from error
    return folder / MODEL_XML


def _with_positions(settings: Any) -> Any:
    """Its patcher counts positions from the cache's length, which is wrong where requests share a pass."""

    class Patcher(settings._MODEL_PATCHER):
        orig_forward: Any
        model_orig_forward: Any

        def __init__(self, *given: Any, **named: Any) -> None:
            super().__init__(*given, **named)
            with_states, plain = self.orig_forward, self.model_orig_forward

            def forward(input_ids: Any, attention_mask: Any, position_ids: Any, cache_params: Any) -> Any:
                self.model_orig_forward = functools.partial(plain, position_ids=position_ids)
                outputs = with_states(input_ids, attention_mask, cache_params)
                self.model_orig_forward = plain
                return outputs

            self.orig_forward = self.patched_forward = forward

    return type(settings.__name__, (settings,), {"_MODEL_PATCHER": Patcher})


def _with_whole_cache(settings: Any) -> Any:
    """Its example input has a sliding layer's cache cut to the window, and a mask that is not."""
    text, caches = settings.DUMMY_INPUT_GENERATOR_CLASSES

    def generate(self: Any, *given: Any, **named: Any) -> Any:
        self.sliding_window = self.sequence_length
        return caches.generate(self, *given, **named)

    whole = type(caches.__name__, (caches,), {"generate": generate})
    examples = {"DUMMY_INPUT_GENERATOR_CLASSES": (text, whole), "DUMMY_PKV_GENERATOR_CLASS": whole}
    return type(settings.__name__, (settings,), examples)


def _make_traceable(module: Any) -> None:
    for name, buffer in module.named_buffers(remove_duplicate=False):  # Long rope gives one two names.
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer.clone())
    if (config := module.config).model_type == "qwen3_moe" and not hasattr(config, "head_dim"):
        config.head_dim = config.hidden_size // config.num_attention_heads
