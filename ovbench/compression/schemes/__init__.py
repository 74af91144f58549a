"""How a recipe's `quantize` section stores weights: a class for each scheme, chosen by its `scheme` key."""

import functools
from typing import Any, Literal

from pydantic import create_model

from ovbench.compression.schemes.base import Scheme
from ovbench.compression.schemes.fitted import FittedInt4
from ovbench.compression.schemes.floats import Bf16, Fp16
from ovbench.compression.schemes.four_bit import Int4, Nf4
from ovbench.compression.schemes.int8 import Int8
from ovbench.compression.schemes.keep import Keep
from ovbench.compression.schemes.w8a8 import W8a8, W8a8Dynamic
from ovbench.system.yaml_files import Strict

# The first is the default.
SCHEMES: list[type[Scheme]] = [W8a8, W8a8Dynamic, Fp16, Bf16, Int8, Int4, FittedInt4, Nf4, Keep]


def read_scheme(section: Any) -> Scheme | None:
    """Other schemes' keys are checked and then dropped, so that `--set quantize.scheme=` alone works."""
    if section is None or isinstance(section, Scheme):
        return section
    given = any_scheme().model_validate(section).model_dump(exclude_unset=True)
    scheme = {scheme.tag(): scheme for scheme in SCHEMES}[given.get("scheme", SCHEMES[0].tag())]
    return scheme.model_validate({key: value for key, value in given.items() if key in scheme.model_fields})


def any_scheme() -> type[Strict]:
    return _with_all_keys(*SCHEMES)


@functools.cache
def _with_all_keys(*schemes: type[Scheme]) -> type[Strict]:
    tags = tuple(scheme.tag() for scheme in schemes)
    fields: dict[str, Any] = {
        key: (field.annotation, field) for scheme in schemes for key, field in scheme.model_fields.items()
    }
    fields["scheme"] = (Literal[tags], tags[0])
    return create_model("Quantize", __base__=Strict, **fields)
