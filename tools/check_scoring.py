"""Holds `eval` of a variant against other computations.

figures: its scores on chats against transformers' logits and the stored graph's, each in one pass.
speed: the time and memory of its scoring against those of a prefill of the same tokens, by turns.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import numpy as np

import ovbench
from ovbench.artifacts.graph_set import GraphSet
from ovbench.artifacts.paged import PagedModel
from ovbench.artifacts.variant import Variant
from ovbench.bench.scoring.perplexity import Tally, score_windows
from ovbench.bench.scoring.reference import Reference
from ovbench.bench.scoring.settings import ChatUse, TextScoring
from ovbench.bench.scoring.windows import WindowCutter, Windows
from ovbench.bench.targets.target import source_of
from ovbench.engines.openvino.scored import OpenVinoModel
from ovbench.models.source import Source
from ovbench.results.schema import Case
from ovbench.system.child import call_in_child
from ovbench.system.machine import usable_cpus
from ovbench.system.scratch import scratch_folder


def figures(variant: Variant, source: Source, options: argparse.Namespace) -> None:
    import torch
    from optimum.intel import OVModelForCausalLM
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    settings = {
        "kernel": "stock",
        "inference_precision": "f32",
        "kv_dtype": "f32",
        "windows": options.windows,
    }
    with scratch_folder() as scratch:
        ovbench.export(variant.folder, out=scratch / "export")
        (row,) = ovbench.evaluate(variant.folder, data=options.data, results=scratch, **settings)
        exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
        ours = OVModelForCausalLM.from_pretrained(scratch / "export", ov_config=exact)
    theirs = AutoModelForCausalLM.from_pretrained(source.checkpoint, dtype=torch.float32)
    tokenizer, terms = PreTrainedTokenizerFast.from_pretrained(source.checkpoint), []
    for line in options.data.read_text().splitlines()[: options.windows]:
        messages = json.loads(line)["messages"]
        tokens = tokenizer.apply_chat_template(messages, return_tensors="pt")
        with torch.no_grad():
            p, q = (model(**tokens).logits[0].double().log_softmax(-1) for model in (theirs, ours))
        for turn in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            ids = tokens.input_ids[0].tolist()
            start = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True).input_ids)
            for at in range(start, ids.index(tokenizer.eos_token_id, start) + 1):
                a, b = p[at - 1], q[at - 1]
                terms.append([at + 1, a[ids[at]] - b[ids[at]], a.exp() @ (a - b), a.argmax() == b.argmax()])
    places, excess, divergence, agrees = np.array(terms, float).T
    found = {"scored_tokens": len(places), "perplexity_increase": np.expm1(excess.mean())}
    for key, value in (
        found | {"kl_divergence": divergence.mean(), "top_token_agreement": agrees.mean()}
    ).items():
        print(f"{key}: {row[key]:.5g} against {value:.5g}")
    for part in reversed(row["kl_by_position"]):
        within = (places <= part["up_to"]) & (
            places > 2 ** np.ceil(np.log2(part["up_to"]) - 1) * (part["up_to"] > 32)
        )
        print(f"up to {part['up_to']}: {part['kl_divergence']:.5g} against {divergence[within].mean():.5g}")


def speed(variant: Variant, source: Source, options: argparse.Namespace) -> None:
    scoring = TextScoring(data=options.data, window=options.window, windows=options.windows)
    windows = WindowCutter(scoring, ChatUse("auto", None), False).of_source(source)
    (reference := Reference(source, windows)).store(range(len(windows)), False)
    case = Case(
        model="", variant=variant.name, engine="openvino", inference_precision="f32", threads=usable_cpus()
    )
    model = OpenVinoModel(case, GraphSet.open(variant, options.kernel, None, variant.folder))
    for _ in range(options.rounds):
        (prefill, least), (scored, most) = (
            call_in_child(_timed, model, windows, given) for given in (None, reference)
        )
        print(f"prefill {prefill:.1f} s in {least:.2f} GB, scoring {scored:.1f} s in {most:.2f} GB")


def _timed(model: OpenVinoModel, windows: Windows, reference: Reference | None) -> tuple[float, float]:
    """Both load the model. The prefill takes a window in one pass, as an export does."""
    started = time.perf_counter()
    if reference:
        score_windows(model, Tally(windows, {}), [range(len(windows))], reference, False, False)
    else:
        paged = PagedModel(*model.graph_set.for_paging, model.properties)
        for window in windows.cut.windows:
            paged.reset()
            paged.feed([window.tokens], last=1)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("figures", "speed"))
    parser.add_argument("variant", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--kernel", default="packed")
    for flag, default in (("--window", 8192), ("--windows", 1), ("--rounds", 1)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    variant = Variant.open(options.variant)
    check = figures if options.check == "figures" else speed
    check(variant, source_of(variant.manifest.source, Path("models")), options)


if __name__ == "__main__":
    import check_scoring  # A child finds its functions only under this name.

    check_scoring.main()
