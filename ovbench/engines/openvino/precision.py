"""The type that OpenVINO computes in when it is told nothing, as in an untouched deployment."""

import functools
import os

from ovbench.system.child import call_in_child
from ovbench.system.errors import require_choice

AUTO = "auto"


def automatic_precision() -> str:
    if given := os.environ.get("OVBENCH_AUTO_PRECISION"):
        return require_choice("OVBENCH_AUTO_PRECISION", given, ("f32", "f16", "bf16"))
    return _asked_once()


@functools.cache
def _asked_once() -> str:
    return call_in_child(_ask_openvino)


def _ask_openvino() -> str:
    import openvino as ov

    return ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
