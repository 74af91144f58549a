"""Brings a stored result up to today's schema as it is read. Its file stays as it is."""

import re
from typing import Any

from ovbench.results.causes import classify
from ovbench.results.schema import EngineKeys, WorkloadKeys
from ovbench.system.errors import Cause

_Content = dict[str, Any]

# Schema 1 had these only in its sentences.
_METHOD_NOTE = re.compile(
    r"Of the linear weights, the kernel|For `\w+`, its int8|PyTorch ran|The requests are|`step` runs its"
    r"|Its \w+ weights are widened, and|.* ran with \w+ attention and a cache in|Its linear weights are"
    r"|Its importance matrix is"
)
_CAUSES = {
    Cause.OUT_OF_MEMORY: r"lack of memory|of memory, and",
    Cause.DISK: r"of disk|disk is full",
    Cause.LOST_WORKER: r"worker was lost",
    Cause.NO_ACCESS: r"neither a folder|did not deliver",
    Cause.REMOTE_CODE: r"trust-remote-code",
    Cause.UNSUPPORTED: r"cannot export|cannot compress",
    Cause.BAD_SHAPE: r"does not divide|past the limit",
    Cause.INTERRUPTED: r"Unfinished:",
}


def migrated(content: _Content) -> _Content:
    return _from_1(content) if content["schema_version"] == 1 else content


def _from_1(content: _Content) -> _Content:
    for served in filter(None, (measured.get("served") for measured in content.get("rounds", ()))):
        served["time_slices"] = served.pop("stretches")
        for request in served["requests"]:
            request["time_slice"] = request.pop("stretch")
    notes = [
        {"text": text, "kind": "method" if _METHOD_NOTE.match(text) else "caution"}
        for text in content.get("notes", ())
    ]
    cause = _cause_in(content.get("reason") or "") if content.get("status") == "failed" else None
    case = dict(content["case"])
    for part, model in (("runtime", EngineKeys), ("work", WorkloadKeys)):
        case[part] = {key: case.pop(key) for key in model.model_fields if key in case}
    return content | {"schema_version": 2, "case": case, "notes": notes, "cause": cause}


def _cause_in(reason: str) -> Cause:
    return next((cause for cause, words in _CAUSES.items() if re.search(words, reason)), classify(reason))
