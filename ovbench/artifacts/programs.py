"""The programs that load an export in OpenVINO GenAI. They lie in its folder, and run from anywhere."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import jinja2

from ovbench.system.files import write_atomically

GENERATE_FILE, SERVE_FILE, REQUIREMENTS_FILE = "generate.py", "serve.py", "requirements.txt"
_PACKAGES = ("openvino", "openvino-genai", "openvino-tokenizers")


@dataclass(frozen=True)
class Loading:
    """How an export must be loaded to be the model that was scored."""

    properties: dict[str, str]
    library: str | None
    graph_folder: str | None  # Where GenAI needs another graph than the folder's own.
    is_paged: bool
    rope_switch: int | None
    context_limit: int | None


def pinned_packages() -> list[str]:
    return [f"{name}=={metadata.version(name)}" for name in _PACKAGES]


def write_programs(folder: Path, loading: Loading) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ovbench.artifacts"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    for name in (GENERATE_FILE, SERVE_FILE):
        program = templates.get_template("program.py.jinja").render(vars(loading), serves=name == SERVE_FILE)
        write_atomically(folder / name, program)
