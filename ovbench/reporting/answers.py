"""The file of --answers: what the source and each variant said, side by side. Only it holds that text."""

import difflib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from ovbench.reporting import markdown
from ovbench.reporting.reports import write_text
from ovbench.results.exchanges import Asked, Said
from ovbench.results.store import Record
from ovbench.system.errors import InputError
from ovbench.system.ownership import require_output

SOURCE = "source"
_MARK = "\u25b6"


@dataclass(frozen=True)
class Comparison:
    asked: Asked
    said: dict[str, Said]  # The source's comes first.

    def first_difference(self, name: str) -> int | None:
        """In characters. The source's is the earliest from any variant."""
        if name == SOURCE:
            places = (self.first_difference(other) for other in self.said if other != SOURCE)
            return min((place for place in places if place is not None), default=None)
        texts = [self.said[SOURCE].text, self.said[name].text]
        return None if texts[0] == texts[1] else len(os.path.commonprefix(texts))  # noqa: RUF071

    def parts(self, name: str) -> tuple[str, str | None]:
        """Before the first difference, and from it on."""
        text, place = self.said[name].text, self.first_difference(name)
        return (text, None) if place is None else (text[:place], text[place:])

    @property
    def likeness(self) -> tuple[float, int]:
        """Of the variant that is least like the source, by words."""
        source, *others = (said.text.split() for said in self.said.values())
        ratio = min(difflib.SequenceMatcher(None, source, words, False).ratio() for words in others)
        return ratio, -(self.first_difference(SOURCE) is not None)


def require_answers_file(path: Path) -> None:
    if path.suffix.lower() not in _RENDERERS:
        raise InputError(f"--answers {path}: the name decides the format. End it in .html, .md or .jsonl.")
    require_output(path)


def write_answers(path: Path, records: Sequence[Record]) -> None:
    comparisons: dict[tuple[object, ...], Comparison] = {}
    for name, record in _named(
        [record for record in records if record.exchanges], is_read=path.suffix.lower() != ".jsonl"
    ):
        for asked, source, said in record.exchanges:
            comparisons.setdefault((asked, source), Comparison(asked, {SOURCE: source})).said[name] = said
    ordered = sorted(comparisons.values(), key=lambda found: (found.asked.task or "", found.likeness))
    write_text(path, _RENDERERS[path.suffix.lower()](ordered))


def _named(records: Sequence[Record], *, is_read: bool) -> Iterator[tuple[str, Record]]:
    """A program gets the variant's own name, unless it ran in several ways."""
    cases = {record.result.case.updated(inference_precision=None) for record in records}
    counts, has_several = (
        Counter((case.model, case.variant) for case in cases),
        len({case.model for case in cases}) > 1,
    )
    for record in records:
        case = record.result.case
        name = case.variant if counts[case.model, case.variant] == 1 and not is_read else case.short_name
        name += f" (torch {case.device})" * (case.engine == "torch") + " (variant)" * (name == SOURCE)
        yield f"{case.model}/" * has_several + name, record


def _as_jsonl(comparisons: Sequence[Comparison]) -> str:
    records = (
        {
            "prompt": found.asked.prompt,
            "answers": {name: said.text for name, said in found.said.items()},
            "first_difference": {name: found.first_difference(name) for name in found.said if name != SOURCE},
            "marks": {name: said.marks for name, said in found.said.items() if said.marks},
            "earlier": [{"role": role, "content": text} for role, text in found.asked.earlier],
            "task": found.asked.task,
            "expected": found.asked.expected,
        }
        for found in comparisons
    )
    return "".join(json.dumps(record) + "\n" for record in records)


def _as_markdown(comparisons: Sequence[Comparison]) -> str:
    def cell(text: str) -> str:
        return "<br>".join(map(markdown.escaped, text.splitlines()))

    parts = ["# Answers", f"Those that differ most come first, and {_MARK} marks the first difference."]
    for number, found in enumerate(comparisons, start=1):
        asked, titles, cells = found.asked, [], []
        for name, said in found.said.items():
            same, rest = found.parts(name)
            titles.append(markdown.escaped(name + f": {', '.join(said.marks)}" * bool(said.marks)))
            cells.append(cell(same) + ("" if rest is None else f"{_MARK}{cell(rest)}"))
        parts += [
            f"## {number}" + f". {markdown.escaped(asked.task or '')}" * bool(asked.task),
            markdown.code(asked.prompt),
            f"Expected: {cell(asked.expected or '')}" * bool(asked.task),
            "\n".join(f"| {' | '.join(line)} |" for line in (titles, ["---"] * len(titles), cells)),
        ]
    return markdown.document(*parts)


def _as_html(comparisons: Sequence[Comparison]) -> str:
    from ovbench.reporting.templates import asset, template

    marks: dict[str, Counter[str]] = {}
    for name, said in (pair for found in comparisons for pair in found.said.items()):
        marks.setdefault(name, Counter()).update(said.marks)
    return template("answers.html").render(
        comparisons=comparisons, marks=marks, style=Markup(asset("page.css"))
    )


_RENDERERS: dict[str, Callable[[Sequence[Comparison]], str]] = {
    ".html": _as_html,
    ".md": _as_markdown,
    ".jsonl": _as_jsonl,
}
