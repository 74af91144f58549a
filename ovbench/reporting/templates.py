"""The files that pages are made of."""

from pathlib import Path

import jinja2

_FOLDER = Path(__file__).with_name("assets")


def asset(name: str) -> str:
    return (_FOLDER / name).read_text()


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(name)
