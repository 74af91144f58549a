import itertools
import re
from types import SimpleNamespace

import torch

from ovbench.compression.recipe.schema import Distill
from ovbench.compression.train import distill


def test_the_time_left_counts_down_from_the_recipes_minutes(monkeypatch, tmp_path, capsys):
    ten_minutes_a_step = itertools.count(step=600)
    outputs = torch.ones(1, 2, 4)
    monkeypatch.setattr(distill, "time", SimpleNamespace(monotonic=lambda: next(ten_minutes_a_step)))
    monkeypatch.setattr(distill, "_forward", lambda *_: (outputs, [outputs]))
    optimizer = SimpleNamespace(step=lambda *_: None, weights=[])
    distill._train(None, None, int, optimizer, Distill(minutes=35), tmp_path / "checkpoint")
    assert re.findall("about (.*) left", capsys.readouterr().err) == ["25 min", "15 min", "5 min", "0 s"]
