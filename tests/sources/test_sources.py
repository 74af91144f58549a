import json

import pytest
import torch
from pyarrow import parquet, table

from ovbench import InputError
from ovbench.models.checkpoint import Checkpoint
from ovbench.models.source import resolve_source
from ovbench.system import hub_access as hub
from ovbench.text.corpus import load_text


def test_without_the_hub_the_python_manual_is_named_and_split_without_overlap(monkeypatch, capsys):
    monkeypatch.setattr(hub, "fetch_dataset_file", lambda *_: None)
    halves = [load_text(None, purpose) for purpose in ("calibration", "scoring")]
    assert "python-manual:second-half" in capsys.readouterr().err
    first, second = (
        {" ".join(part.split()) for part in half.content.split("\n\n")} - {""} for half in halves
    )
    assert not first & second
    assert min(len(half.content) for half in halves) > 100_000


def test_wikitext_rows_are_joined_as_in_the_raw_files(monkeypatch, tmp_path):
    parquet.write_table(table({"text": ["", " = Title = \n", "", " Body . \n"]}), tmp_path / "rows.parquet")
    monkeypatch.setattr(hub, "fetch_dataset_file", lambda *_: tmp_path / "rows.parquet")
    text = load_text("wikitext2", "scoring")
    assert (text.name, text.content) == ("wikitext2:test", " \n = Title = \n \n Body . \n")


def test_text_hashes_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "unix.txt").write_bytes("caf\u00e9\nbar\n".encode())
    (tmp_path / "windows.txt").write_bytes("caf\u00e9\r\nbar\r\n".encode("utf-16"))
    (tmp_path / "latin.txt").write_bytes("bar\ncaf\u00e9\n".encode("latin-1"))
    assert (
        load_text(tmp_path / "unix.txt", "scoring").sha256
        == load_text(tmp_path / "windows.txt", "scoring").sha256
    )
    with pytest.raises(InputError, match=r"latin\.txt is not UTF-8"):
        load_text(tmp_path / "latin.txt", "scoring")


def test_an_encoder_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "bert", "architectures": ["BertForMaskedLM"]})
    )
    with pytest.raises(InputError, match=r"not a causal language model.*BertForMaskedLM"):
        resolve_source(str(tmp_path))


def test_pickled_weights_load_as_tensors_only(tmp_path):
    torch.save({"h.weight": torch.ones(2, 3, dtype=torch.float16)}, tmp_path / "pytorch_model.bin")
    assert torch.equal(Checkpoint(tmp_path, "transformer").read("transformer.h.weight"), torch.ones(2, 3))
    torch.save({"h.weight": tmp_path}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than tensors"):
        Checkpoint(tmp_path, "transformer")


def test_a_pointer_or_a_missing_shard_is_named(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "part.safetensors"}})
    )
    with pytest.raises(InputError, match=r"part\.safetensors is missing"):
        Checkpoint(tmp_path, "model")
    (tmp_path / "part.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        Checkpoint(tmp_path, "model")
