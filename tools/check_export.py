"""Holds the rows of `generate` against a wall clock around the export's own program. The two take turns."""

import argparse
import functools
import runpy
import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import ovbench
from ovbench.artifacts.artifact import Variants
from ovbench.engines.base import Job, Setup
from ovbench.engines.commands import Command
from ovbench.engines.genai.engine import GenAi
from ovbench.engines.looping import random_prompt, wall_clock
from ovbench.engines.registry import ENGINES
from ovbench.engines.sessions import Call, Remote, Timed
from ovbench.results.speedups import paired_ratio
from ovbench.results.store import load_records
from ovbench.system.workers import answer_calls

NEW_TOKENS = 32


class Program:
    """generate.py runs as a user would run it. Then its pipeline answers whole prompts."""

    def __init__(self, program: str, vocabulary: int, context: int) -> None:
        sys.argv = [program, "Hi"]
        self._pipeline = runpy.run_path(program, run_name="__main__")["pipeline"]
        self._prompt = functools.partial(random_prompt, vocabulary, 1, context)
        self._seed, self._tokens_ms = 0, list[float]()
        self._answer(4)

    def ready(self) -> int:
        return NEW_TOKENS - 1

    def run(self, call: Call, count: int) -> Timed:
        return Timed(
            [self._first_token() if call is Call.PROMPT else self._later_token() for _ in range(count)]
        )

    def report(self) -> dict[str, Any]:
        return {}

    def idle_mb(self, _reads_all: bool) -> float:
        return 0

    def _first_token(self) -> float:
        self._seed += 1
        return self._answer(1)

    def _later_token(self) -> float:
        """The mean of a whole answer. The prefix cache has its prompt, whose remaining cost is taken off."""
        if not self._tokens_ms:
            self._tokens_ms = [(self._answer(NEW_TOKENS) - self._answer(1)) / (NEW_TOKENS - 1)] * (
                NEW_TOKENS - 1
            )
        return self._tokens_ms.pop()

    def _answer(self, count: int) -> float:
        import openvino as ov

        prompt = ov.Tensor(self._prompt(self._seed))
        return wall_clock(
            lambda: self._pipeline.generate(prompt, max_new_tokens=count, ignore_eos=True, do_sample=False)
        )


class ExportSetup(Setup[Variants]):
    def prepare(self) -> None:
        job = self.job
        self._export = job.folder.parents[2] / "export"
        if not self._export.exists():
            ovbench.export(job.artifact.parts[0].folder, kernel=job.case.kernel, out=self._export)
        job.folder.mkdir(parents=True)

    def open(self) -> AbstractContextManager[Remote]:
        words = (
            Path(__file__).absolute(),
            "--program",
            self._export / "generate.py",
            self.job.artifact.vocabulary,
            self.job.case.context,
        )
        return self._start("The export", Command("", [list(map(str, words))]))


class Export(GenAi):
    name = "export"

    def set_up(self, job: Job[Variants]) -> Setup[Variants]:
        return ExportSetup(job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", type=Path)
    parser.add_argument("--kernel", default="stock")
    parser.add_argument("--context", default="512,2048")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--time-budget", type=int, default=120)
    options = vars(parser.parse_args())
    ENGINES[Export.name] = Export
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        case = {"workload": "generate", "engine": "genai,export", "new_tokens": NEW_TOKENS}
        rows = ovbench.run(options.pop("variant"), results=Path(scratch).absolute(), **case, **options)
        results = [record.result for record in load_records({Path(row["result"]) for row in rows})]
    for ours, theirs in zip(results[: len(results) // 2], results[len(results) // 2 :], strict=True):
        for phase in ours.phases:
            times = f"{ours.latency_ms(phase):.1f} ms, and the export {theirs.latency_ms(phase):.1f}"
            ratio = "{:.3f} ({:.3f}-{:.3f})".format(*paired_ratio(ours, theirs, phase))
            print(f"context {ours.case.context}, {phase}: {times}. The row's over the export's: {ratio}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--program"]:
        answer_calls(functools.partial(Program, sys.argv[2], *map(int, sys.argv[3:])))
    else:
        main()
