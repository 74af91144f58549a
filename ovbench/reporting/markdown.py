"""Markdown in which names from users' files stay text."""

import re
from collections.abc import Sequence

from ovbench.reporting.columns import Section
from ovbench.system.console import printable

CODE_SPAN = re.compile(r"(?<!`)`([^`]+)`(?!`)")


def escaped(text: str) -> str:
    marked = re.sub(r"([\\`*\[\]|~$]|(?<![A-Za-z0-9])_|^[#+-](?!\d))", r"\\\1", printable(text))
    return marked.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def prose(text: str) -> str:
    """A sentence of ovbench's. Its code spans stay, as nothing in one is markup."""
    parts = CODE_SPAN.split(printable(text))
    return "".join(f"`{part}`" if index % 2 else escaped(part) for index, part in enumerate(parts))


def bullets(sentences: Sequence[str]) -> str:
    return "\n".join(f"- {prose(sentence)}" for sentence in sentences)


def table(section: Section) -> str:
    lines = [
        [escaped(column.title) for column in section.columns],
        ["--:" if column.numeric else "---" for column in section.columns],
        *(map(escaped, cells) for cells in zip(*(column.cells for column in section.columns), strict=True)),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(text: str) -> str:
    """Indented, as no content can end such a block."""
    return "\n".join(f"    {line}".rstrip() for line in text.strip("\n").splitlines())


def document(*parts: str) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"
