"""Where a walk stands after each block, so that a killed build goes on from there."""

from collections.abc import Sequence

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ovbench.compression.assemble.draft import Draft, DraftState
from ovbench.system.files import hash_json
from ovbench.system.machine import package_versions

_FILE = "resume.safetensors"


class _Position(BaseModel):
    key: str
    blocks: int
    drafts: list[DraftState]


class Bookmark:
    """One file, replaced atomically, in the first draft of a walk."""

    def __init__(self, drafts: Sequence[Draft]) -> None:
        self._drafts = drafts
        self._path = drafts[0].folder / _FILE
        jobs = [draft.job for draft in drafts]
        self._key = hash_json(
            [package_versions(), [(job.name, job.fingerprint, job.description) for job in jobs]]
        )

    def save(self, blocks: int, hidden: Sequence[torch.Tensor]) -> None:
        position = _Position(key=self._key, blocks=blocks, drafts=[draft.state for draft in self._drafts])
        unfinished = self._path.with_suffix(".tmp")
        tensors = {str(index): tensor.contiguous() for index, tensor in enumerate(hidden)}
        save_file(tensors, unfinished, {"position": position.model_dump_json()})
        unfinished.replace(self._path)

    def restore(self) -> tuple[int, list[torch.Tensor]]:
        """The finished blocks, and the windows after them. Without a match, the drafts start empty."""
        try:
            with safe_open(self._path, "pt") as saved:
                position = _Position.model_validate_json(saved.metadata()["position"])
                if position.key == self._key and all(map(Draft.go_on_from, self._drafts, position.drafts)):
                    return position.blocks, [
                        saved.get_tensor(str(n)).clone() for n in range(len(saved.keys()))
                    ]
        except (OSError, SafetensorError, ValidationError):
            pass
        for draft in self._drafts:
            draft.start_empty()
        return 0, []

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        self._path.with_suffix(".tmp").unlink(missing_ok=True)
