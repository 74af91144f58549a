"""The settings that say which variants are meant, and how the missing ones are built."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ovbench.compression.to_gguf.types import GgufType
from ovbench.models.overrides import SourceOverrides, layers_in
from ovbench.system.errors import InputError
from ovbench.system.settings import Flag, Keyword, Settings, as_list
from ovbench.text.chats import Chat, calibration_hashes


def _as_overrides(given: Any) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {str(key): "null" if value is None else str(value) for key, value in given.items()}
    overrides = {}
    for override in map(str, given if isinstance(given, list | tuple) else [given]):
        key, equals, value = (part.strip() for part in override.partition("="))
        if not (key and equals):
            raise InputError(f"--set {override}: write KEY=VALUE, such as calibration.samples=8.")
        overrides[key] = value
    return overrides


def _as_switch(given: Any) -> Any:
    """YAML reads `on` and `off` as truth values."""
    return {True: "on", False: "off"}[given] if isinstance(given, bool) else given


class Building(Settings):
    recipe: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda given: [os.fspath(part) for part in as_list(given)]),
        Flag("RECIPE,...", "Names from `ovbench list`, or YAML files. Missing ones are built.", scores=True),
    ] = ()
    gguf: Annotated[
        tuple[GgufType, ...],
        BeforeValidator(as_list),
        AfterValidator(lambda types: tuple(dict.fromkeys(types))),
        Flag(
            "TYPE,...", "GGUF files of the same source for llama.cpp, such as Q4_0,Q4_K_M,Q8_0.", scores=True
        ),
    ] = ()
    imatrix: Annotated[
        Keyword[Literal["on", "off"]] | None,
        BeforeValidator(_as_switch),
        Flag(
            "on|off",
            "Quantize GGUF files with an importance matrix from the calibration text.  "
            "[default: on for real weights]",
            sweep=True,
            scores=True,
        ),
    ] = None
    out: Annotated[Path, Flag("DIR", "Where variants are kept.", scores=True)] = Path("models")
    calibration: Annotated[
        str | Path | None,
        Flag("FILE|wikitext2", "Text to calibrate on.  [default: wikitext2]", sweep=True, scores=True),
    ] = None
    chat: Annotated[
        Keyword[Chat],
        BeforeValidator(_as_switch),
        Flag(
            "auto|on|off",
            "Apply the chat template, and score only the assistant. auto: when the records have roles.",
            sweep=True,
            scores=True,
        ),
    ] = "auto"
    set: Annotated[
        dict[str, str],
        BeforeValidator(_as_overrides),
        Flag(
            "KEY=VALUE ...",
            "Override a recipe key (calibration.samples=8), or cut the model (model.layers=2).",
            sweep=True,
            scores=True,
        ),
    ] = Field(default_factory=dict)
    synthetic: Annotated[
        bool, Flag("", "Make seeded weights from the config alone: for timing, not for quality.", sweep=True)
    ] = False
    force: Annotated[
        bool,
        Flag(
            "",
            "Rebuild a variant (when measuring, only if it no longer matches), and measure anew.",
            scores=True,
        ),
    ] = False
    revision: Annotated[str | None, Flag("BRANCH", "A branch, tag or commit on the Hub.", scores=True)] = None
    trust_remote_code: Annotated[
        bool, Flag("", "Run Python code that comes with the model.", scores=True)
    ] = False
    calibration_is_implied: bool = False  # Then it is for new variants, and others stay as they are.

    def names_other_text(self, text_sha256: str) -> bool:
        if not self.calibration or (self.calibration_is_implied and not self.force):
            return False
        return text_sha256 not in calibration_hashes(self.calibration, self.chat)

    @property
    def source_overrides(self) -> SourceOverrides:
        return SourceOverrides(self.synthetic, layers_in(self.set), self.revision)

    @property
    def recipe_overrides(self) -> dict[str, str]:
        return {key: value for key, value in self.set.items() if not key.startswith("model.")}
