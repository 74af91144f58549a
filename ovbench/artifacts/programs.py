"""The programs that load an export in OpenVINO GenAI. They lie in its folder, and run from anywhere."""

import dataclasses
import json
import platform
import re
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2

from ovbench.artifacts import server
from ovbench.artifacts.genai_tokenizer import TOKENIZER_XMLS
from ovbench.artifacts.ir import paged_token_bytes, read_ir
from ovbench.artifacts.server.deployment import DEPLOYMENT_FILE, Deployment
from ovbench.artifacts.variant import MODEL_XML
from ovbench.models.attention import alibi_slopes, caps_attention, rope_switch
from ovbench.models.config import context_limit
from ovbench.system.errors import InputError
from ovbench.system.files import read_json_object, read_text, write_atomically

GENERATE_FILE, SERVE_FILE, REQUIREMENTS_FILE = "generate.py", "serve.py", "requirements.txt"
BATCHING_FOLDER = "batching"
_SERVER_FOLDER = "ovbench_server"
_RUNTIME = ("openvino", "openvino-genai", "openvino-tokenizers", "numpy")
_OF_THE_SERVER = ("fastapi", "starlette", "pydantic", "uvicorn", "httptools", "prometheus-client")


def pinned_packages(*, serves: bool) -> list[str]:
    return [f"{name}=={metadata.version(name)}" for name in _RUNTIME + _OF_THE_SERVER * serves]


def describe_deployment(folder: Path, name: str, properties: dict[str, str], **keys: Any) -> Deployment:
    """Of the graph and the config in that folder."""
    config, ir = read_json_object(folder / "config.json"), read_ir(folder / MODEL_XML)
    return Deployment(
        name=name,
        properties=properties,
        rope_switch=rope_switch(config),
        context_limit=context_limit(config),
        vocabulary=config.get("vocab_size") or 0,
        cache_token_bytes=paged_token_bytes(ir.cached_values, properties.get("KV_CACHE_PRECISION")),
        state_bytes=4 * ir.recurrent_values,
        **keys,
    )


def write_programs(folder: Path, deployment: Deployment) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ovbench.artifacts"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    values = dataclasses.asdict(deployment)
    write_atomically(folder / DEPLOYMENT_FILE, json.dumps(values, indent=2) + "\n")
    values |= {
        "package": _SERVER_FOLDER,
        "image": re.sub(r"[^a-z0-9]+", "-", deployment.name.lower()).strip("-") or "model",
        "python": ".".join(platform.python_version_tuple()[:2]),
        "machine": platform.machine(),
        "libc": " ".join(platform.libc_ver()),
    }
    for name in (GENERATE_FILE, SERVE_FILE, "Dockerfile"):
        write_atomically(folder / name, templates.get_template(f"{name}.jinja").render(values))
    (folder / _SERVER_FOLDER).mkdir()
    for module in Path(server.__file__).parent.glob("*.py"):
        shutil.copyfile(module, folder / _SERVER_FOLDER / module.name)


def deployment_of(folder: Path) -> Deployment:
    """Raises InputError for a folder that cannot be served."""
    if (folder / DEPLOYMENT_FILE).exists():
        try:
            return Deployment.read(folder)
        except (TypeError, ValueError) as error:
            raise InputError(f"{folder / DEPLOYMENT_FILE} is damaged ({error}). Export it again.") from None
    if not (folder / GENERATE_FILE).exists() or not (folder / TOKENIZER_XMLS[0]).exists():
        raise InputError(f"{folder} is no export with a tokenizer. `ovbench export VARIANT` writes one.")
    return _of_earlier_export(folder)


def _of_earlier_export(folder: Path) -> Deployment:
    """Only its program holds its settings."""
    config = read_json_object(folder / "config.json")
    if alibi_slopes(config) or rope_switch(config) or caps_attention(config):
        raise InputError(f"Continuous batching would change the model in {folder}. Export it again.")
    return describe_deployment(
        folder,
        folder.name,
        dict(re.findall(r'"([A-Z_]+)": "([^"]*)"', read_text(folder / GENERATE_FILE))),
        library=next((path.name for path in folder.glob("libovbench*.so")), None),
        graph_folder=BATCHING_FOLDER if (folder / BATCHING_FOLDER).is_dir() else None,
        is_paged=True,
    )
