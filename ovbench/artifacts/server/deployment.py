"""How an export must be loaded to be the model that was measured."""

import json
from dataclasses import dataclass
from pathlib import Path

from .drafts import USUAL_GUESSES

DEPLOYMENT_FILE = "serving.json"
BLOCK_TOKENS = 32  # Of a paged cache on the CPU.


@dataclass(frozen=True)
class Deployment:
    name: str
    properties: dict[str, str]  # OpenVINO's.
    library: str | None
    graph_folder: str | None  # Where GenAI needs another graph than the folder's own.
    is_paged: bool
    rope_switch: int | None  # With long rope, a longer sequence has other frequencies at all its positions.
    context_limit: int | None
    vocabulary: int
    cache_token_bytes: float
    cache_tokens: int | None = None  # The least, if a load was measured.
    batched_tokens: int = 256
    max_requests: int = 64
    state_bytes: int = 0  # Of each request's recurrent layers. GenAI's prefix cache would mix those up.
    draft: str | None = None  # lookup, or the folder of a small model's graph.
    draft_tokens: int = USUAL_GUESSES

    @classmethod
    def read(cls, folder: Path) -> "Deployment":
        return cls(**json.loads((folder / DEPLOYMENT_FILE).read_text(encoding="utf-8")))

    @property
    def has_prefix_cache(self) -> bool:
        return self.is_paged and not (self.rope_switch or self.state_bytes)

    @property
    def most_tokens(self) -> int:
        """Of a prompt with its answer."""
        assert self.cache_tokens
        room = (
            self.cache_tokens // BLOCK_TOKENS * BLOCK_TOKENS - BLOCK_TOKENS
        )  # A shared block may be copied.
        return min(room, self.context_limit or room)
